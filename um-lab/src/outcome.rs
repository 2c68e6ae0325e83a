//! What a replay gives back.

use serde::Serialize;

use crate::cost::{CostModel, Work};

/// Everything that [`Replay::run`](crate::Replay::run) produced.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Results {
    /// One for each policy and, within it, each capacity, in the order given.
    pub outcomes: Vec<Outcome>,
    /// How many different pages the trace requests.
    pub distinct_pages: u64,
    /// One line on how the trace was read: requests, pages, format, columns and lines skipped.
    pub reading: String,
    /// What the user should know about the trace, such as that it was cut short.
    pub warnings: Vec<String>,
    /// Why the times of this replay say nothing about a card, if they do not.
    pub why_no_times: Option<String>,
    /// The sentence on what to change, if a [report](crate::Replay::report) was written.
    pub advice: Option<String>,
}

/// The counts of one policy at one capacity. `um replay --json` prints these fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The policy's name.
    pub policy: String,
    /// The room, in pages.
    pub capacity: u64,
    /// Requests for pages, counted after ranges are split. Like all counts, it leaves out a warm-up.
    pub requests: u64,
    /// Requests that had to wait for their page. A hit on a prefetched page is none.
    pub misses: u64,
    /// Pages evicted, clean ones too.
    pub evictions: u64,
    /// Bytes copied in. Zeroing a fresh page copies none.
    pub bytes_to_device: u64,
    /// Bytes copied back. Nothing is flushed at the end.
    pub bytes_to_host: u64,
    /// How long the [`CostModel`] expects a card to take, but see [`Results::why_no_times`].
    pub modelled_seconds: f64,
    /// The page size.
    pub page_bytes: u64,
    /// The prefetcher's name.
    pub prefetch: String,
    /// Pages fetched ahead of any request.
    pub prefetches: u64,
    /// Those of them that were then requested.
    pub prefetches_used: u64,
    /// Those of them that left unrequested.
    pub prefetches_wasted: u64,
    /// Wrong answers and panics of the policy or the prefetcher that the engine worked around.
    pub policy_errors: u64,
    /// Pages that had to be mapped, because they did not get back the frame that they last had.
    pub remaps: u64,
    /// The modelled time of one steady step, for a whole program whose launches repeat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_seconds: Option<f64>,
}

impl Outcome {
    /// Bytes copied either way.
    pub(crate) fn traffic(&self) -> u64 {
        self.bytes_to_device.saturating_add(self.bytes_to_host)
    }

    pub(crate) fn budget_bytes(&self) -> u64 {
        self.capacity * self.page_bytes
    }
}

/// The measured part of an [`Outcome`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub requests: u64,
    pub misses: u64,
    pub evictions: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
    pub prefetches: u64,
    pub prefetches_used: u64,
    pub prefetches_wasted: u64,
    pub policy_errors: u64,
    pub remaps: u64,
    pub seconds: f64,
    pub step_seconds: Option<f64>,
}

impl Counts {
    /// Adds the bytes and the time of work in which nothing overlaps.
    pub fn with_serial(self, work: &Work, cost: &CostModel) -> Self {
        let Work { bytes_to_device, bytes_to_host, remaps, .. } = *work;
        Self { bytes_to_device, bytes_to_host, remaps, seconds: cost.serial_seconds(work), ..self }
    }

    /// What was counted after `earlier`. A policy's errors count whenever they came.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests - earlier.requests,
            misses: self.misses - earlier.misses,
            evictions: self.evictions - earlier.evictions,
            bytes_to_device: self.bytes_to_device - earlier.bytes_to_device,
            bytes_to_host: self.bytes_to_host - earlier.bytes_to_host,
            prefetches: self.prefetches - earlier.prefetches,
            prefetches_used: self.prefetches_used - earlier.prefetches_used,
            prefetches_wasted: self.prefetches_wasted - earlier.prefetches_wasted,
            policy_errors: self.policy_errors,
            remaps: self.remaps - earlier.remaps,
            seconds: self.seconds - earlier.seconds,
            step_seconds: self.step_seconds,
        }
    }
}
