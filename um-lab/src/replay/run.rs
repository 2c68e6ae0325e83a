//! One policy at one capacity, and the guard that keeps a failing policy from ending the process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use um_core::policy::{self, Policy};
use um_core::prefetch::{self, Prefetcher};
use um_core::{Error, ErrorKind, Result};

use crate::cost::{CostModel, Export};
use crate::outcome::{Counts, Outcome};
use crate::report::PageMap;
use crate::warm_up::leaves_nothing;

pub(super) type Factory<T> = Arc<dyn Fn() -> Result<Box<T>> + Send + Sync>;

/// The names that [`Replay::policy`](crate::Replay::policy) takes: those that also run live, then
/// `nvidia` and `belady`.
pub fn policy_names() -> impl Iterator<Item = &'static str> {
    policy::names().chain(["nvidia", "belady"])
}

#[derive(Clone)]
pub(super) struct Candidate {
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone)]
pub(super) enum Kind {
    Live(Factory<dyn Policy>),
    Belady,
    Nvidia,
}

impl Candidate {
    pub fn built_in(name: &str) -> Result<Self> {
        let tidy = name.trim().to_ascii_lowercase();
        let kind = match tidy.as_str() {
            "belady" => Kind::Belady,
            "nvidia" => Kind::Nvidia,
            _ if policy::names().any(|known| tidy.split(':').next() == Some(known)) => {
                policy::by_name(&tidy)?;
                let name = tidy.clone();
                Kind::Live(Arc::new(move || policy::by_name(&name)))
            }
            _ => {
                let names = policy_names().collect::<Vec<_>>().join(", ");
                let hint = match name.contains('=') {
                    true => ". Parameters follow a live policy's name, each after a colon",
                    false => "",
                };
                let message = format!("unknown policy {name:?}; choose from {names}{hint}");
                return Err(Error::invalid(message));
            }
        };
        Ok(Self { name: tidy, kind })
    }
}

#[derive(Clone)]
pub(super) struct Prefetch {
    pub name: String,
    pub make: Factory<dyn Prefetcher>,
}

impl Prefetch {
    pub fn built_in(name: &str) -> Result<Self> {
        prefetch::by_name(name)?;
        let name = name.trim().to_ascii_lowercase();
        Ok(Self { name: name.clone(), make: Arc::new(move || prefetch::by_name(&name)) })
    }
}

/// The settings that all runs of a replay share.
pub(super) struct Common {
    pub page_bytes: u64,
    pub prefetch: Prefetch,
    pub depth: usize,
    pub pack_ratio: Option<f64>,
    pub seed: u64,
    /// How many requests are left out of the counts.
    pub warm_up: u64,
    pub cost: CostModel,
}

impl Common {
    /// Whether pages move only when they are requested.
    pub fn is_plain_demand(&self) -> bool {
        self.prefetch.name == "none"
            && self.depth == 0
            && self.pack_ratio.is_none_or(|ratio| ratio == 1.0)
    }

    /// Fails if the warm-up took every request.
    pub fn check_counted(&self, outcome: &Outcome) -> Result<()> {
        if self.warm_up > 0 && outcome.requests == 0 {
            return Err(leaves_nothing(self.warm_up));
        }
        Ok(())
    }
}

/// What to draw from a run besides its counts.
#[derive(Default)]
pub(super) struct Watch<'a> {
    pub map: Option<&'a mut PageMap>,
    pub export: Option<&'a mut Export>,
}

#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub policy: &'a Candidate,
    pub capacity: u64,
    pub common: &'a Common,
}

impl Run<'_> {
    /// The driver has no prefetcher but its own.
    pub fn prefetch(&self) -> &str {
        match self.policy.kind {
            Kind::Nvidia if self.common.prefetch.name != "none" => "tree",
            _ => &self.common.prefetch.name,
        }
    }

    fn outcome(&self, counts: Counts) -> Outcome {
        Outcome {
            policy: self.policy.name.clone(),
            capacity: self.capacity,
            requests: counts.requests,
            misses: counts.misses,
            evictions: counts.evictions,
            bytes_to_device: counts.bytes_to_device,
            bytes_to_host: counts.bytes_to_host,
            modelled_seconds: counts.seconds,
            page_bytes: self.common.page_bytes,
            prefetch: self.prefetch().to_owned(),
            prefetches: counts.prefetches,
            prefetches_used: counts.prefetches_used,
            prefetches_wasted: counts.prefetches_wasted,
            policy_errors: counts.policy_errors,
            remaps: counts.remaps,
            step_seconds: counts.step_seconds,
        }
    }

    /// Calls `play`, and blames the policy for a panic.
    pub fn guard(&self, play: impl FnOnce() -> Result<Counts>) -> Result<Outcome> {
        let result = catch_unwind(AssertUnwindSafe(play)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(Error::new(ErrorKind::Policy, format!("it panicked: {text}")))
        });
        result.map(|counts| self.outcome(counts)).map_err(|error| match error.kind() {
            ErrorKind::Policy => {
                let (name, capacity) = (&self.policy.name, self.capacity);
                let message = format!("the policy {name:?} failed at capacity {capacity}");
                Error::with_source(ErrorKind::Policy, message, error)
            }
            _ => error,
        })
    }
}
