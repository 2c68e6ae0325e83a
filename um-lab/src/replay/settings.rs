//! [`Replay`]: what the user asked to compare.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use um_core::Result;
use um_core::policy::Policy;
use um_core::prefetch::Prefetcher;

use super::run::{Candidate, Kind, Prefetch};
use super::spool::Stop;
use super::workload::Progress;
use crate::capacity::Capacity;
use crate::cost::CostModel;
use crate::warm_up::WarmUp;

/// Replays a trace under each of some policies at each of some capacities.
///
/// A recording replays with its own settings, apart from those that are set here. Any other trace
/// starts cold, with no prefetch and depth 0; unless told otherwise it compares `auto`, `lru` and
/// `belady` with room for half of its pages. A bad setting is reported by [`run`](Self::run).
#[derive(Clone, Default)]
#[must_use]
pub struct Replay {
    pub(super) policies: Vec<Result<Candidate>>,
    pub(super) capacities: Vec<Capacity>,
    pub(super) prefetch: Option<Result<Prefetch>>,
    pub(super) page_bytes: Option<u64>,
    pub(super) depth: Option<usize>,
    pub(super) pack_ratio: Option<f64>,
    pub(super) seed: Option<u64>,
    pub(super) warm_up: Option<WarmUp>,
    pub(super) cost: CostModel,
    pub(super) report: Option<PathBuf>,
    pub(super) timeline: Option<PathBuf>,
    pub(super) progress: Option<Progress>,
    pub(super) stop: Stop,
}

impl Replay {
    /// A replay with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the replay with an error soon after `flag` is set.
    #[doc(hidden)]
    pub fn stopped_by(self, flag: Arc<std::sync::atomic::AtomicBool>) -> Self {
        Self { stop: Stop(flag), ..self }
    }

    /// Adds one of the [`policy_names`](crate::policy_names), in any letter case.
    pub fn policy(mut self, name: &str) -> Self {
        self.policies.push(Candidate::built_in(name));
        self
    }

    /// Adds a policy of your own. `make` is called for each run and device, on any thread.
    ///
    /// In plain demand replay a wrong victim or a panic ends the replay with an error of kind
    /// [`Policy`](um_core::ErrorKind::Policy). The engine works around them, as it does live, and
    /// counts them in [`Outcome::policy_errors`](crate::Outcome::policy_errors).
    pub fn custom_policy<P: Policy + 'static>(
        self,
        name: &str,
        make: impl Fn() -> P + Send + Sync + 'static,
    ) -> Self {
        self.try_custom_policy(name, move || Ok(Box::new(make())))
    }

    /// Like [`custom_policy`](Self::custom_policy), where making one can fail. That ends the replay.
    pub fn try_custom_policy(
        mut self,
        name: &str,
        make: impl Fn() -> Result<Box<dyn Policy>> + Send + Sync + 'static,
    ) -> Self {
        self.policies.push(Ok(Candidate { name: name.into(), kind: Kind::Live(Arc::new(make)) }));
        self
    }

    /// Adds a capacity.
    pub fn capacity(mut self, capacity: Capacity) -> Self {
        self.capacities.push(capacity);
        self
    }

    /// Sets a built-in prefetcher. The `nvidia` policy takes any but `none` to mean its own, `tree`.
    pub fn prefetch(mut self, name: &str) -> Self {
        self.prefetch = Some(Prefetch::built_in(name));
        self
    }

    /// Sets a prefetcher of your own, with any name but `none`.
    pub fn custom_prefetch<P: Prefetcher + 'static>(
        mut self,
        name: &str,
        make: impl Fn() -> P + Send + Sync + 'static,
    ) -> Self {
        let make = move || Ok(Box::new(make()) as Box<dyn Prefetcher>);
        self.prefetch = Some(Ok(Prefetch { name: name.into(), make: Arc::new(make) }));
        self
    }

    /// Sets the page size, a power of two. It is 4 KiB for a trace of addresses, and 2 MiB, the
    /// least page of a GPU, for a trace of ids.
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.page_bytes = Some(bytes);
        self
    }

    /// Sets the pipeline depth.
    pub fn depth(mut self, depth: usize) -> Self {
        self.depth = Some(depth);
        self
    }

    /// Takes every page to pack to this share of its size, such as 0.705 for bf16 or 0.853 for fp32;
    /// 1 turns packing off. By default a recording has its own sizes, and nothing else packs.
    pub fn pack_ratio(mut self, ratio: f64) -> Self {
        self.pack_ratio = Some(ratio);
        self
    }

    /// Sets the seed that policies get.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Plays the start of the trace but leaves it out of the counts and the time. A lease that
    /// begins in the warm-up belongs to it.
    pub fn warm_up(mut self, warm_up: WarmUp) -> Self {
        self.warm_up = Some(warm_up);
        self
    }

    /// Sets the model behind [`Outcome::modelled_seconds`](crate::Outcome::modelled_seconds).
    pub fn cost_model(mut self, cost: CostModel) -> Self {
        self.cost = cost;
        self
    }

    /// Also writes a self-contained HTML report about the first policy at the first capacity.
    pub fn report(mut self, path: impl Into<PathBuf>) -> Self {
        self.report = Some(path.into());
        self
    }

    /// Also writes the modelled migrations and kernels of the first policy at the first capacity,
    /// as JSON that Perfetto opens.
    pub fn timeline(mut self, path: impl Into<PathBuf>) -> Self {
        self.timeline = Some(path.into());
        self
    }

    /// Has `report` called, on any thread, with the number of runs finished and the number planned.
    pub fn on_progress(mut self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policies: Vec<_> = self.policies.iter().flatten().map(|policy| &policy.name).collect();
        let mut fields = f.debug_struct("Replay");
        fields
            .field("policies", &policies)
            .field("capacities", &self.capacities)
            .finish_non_exhaustive()
    }
}
