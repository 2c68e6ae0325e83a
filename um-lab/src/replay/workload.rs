//! A trace that has been read, and the choice of how to play each run on it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;
use um_core::Result;
use um_core::policy::Policy;

use super::demand::Demand;
use super::engine::{self, Chooser};
use super::recording::Recording;
use super::requests::Requests;
use super::run::{Kind, Run, Watch};
use crate::belady::{Belady, Foresight, Oracle};
use crate::nvidia::Driver;
use crate::outcome::{Counts, Outcome};
use crate::report::PageMap;
use crate::script::Script;
use crate::trace::Contents;

pub(super) enum Workload {
    Requests(Requests),
    Recording(Recording),
}

impl Workload {
    pub fn contents(&self) -> &Contents {
        match self {
            Self::Requests(requests) => &requests.contents,
            Self::Recording(recording) => &recording.contents,
        }
    }
}

/// Hears how many runs are finished, and how many are planned.
pub(super) type Progress = Arc<dyn Fn(usize, usize) + Send + Sync>;

pub(super) struct Player<'a> {
    pub workload: &'a Workload,
    foresight: OnceLock<Result<Arc<Foresight>>>,
    progress: Option<&'a Progress>,
    planned: AtomicUsize,
    done: AtomicUsize,
}

impl<'a> Player<'a> {
    pub fn new(workload: &'a Workload, progress: Option<&'a Progress>) -> Self {
        let (foresight, planned, done) = Default::default();
        Self { workload, foresight, progress, planned, done }
    }

    /// Plays the runs on all cores. Each core holds the pages of one run at a time.
    pub fn all(&self, runs: &[Run<'_>]) -> Vec<Result<Outcome>> {
        let planned = self.planned.fetch_add(runs.len(), Ordering::Relaxed) + runs.len();
        let play = |run: &Run<'_>| {
            let outcome = self.one(run, Watch::default());
            let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
            self.progress.into_iter().for_each(|progress| progress(done, planned));
            outcome
        };
        match runs {
            [only] => vec![play(only)],
            _ => runs.par_iter().with_max_len(1).map(play).collect(),
        }
    }

    pub fn one(&self, run: &Run<'_>, watch: Watch<'_>) -> Result<Outcome> {
        run.guard(|| self.counts(run, watch))
    }

    fn counts(&self, run: &Run<'_>, watch: Watch<'_>) -> Result<Counts> {
        let page_bytes = run.common.page_bytes;
        let (script, header): (&dyn Script, _) = match self.workload {
            Workload::Requests(requests) => (requests, None),
            Workload::Recording(recording) => (recording, Some(&recording.header)),
        };
        let plain = run.common.is_plain_demand() && watch.export.is_none();
        match (&run.policy.kind, self.workload) {
            (Kind::Nvidia, workload) => {
                let driver =
                    Driver::new(run.capacity, page_bytes, run.prefetch() == "tree", watch.map);
                match workload {
                    Workload::Requests(requests) => requests.drive(driver, run),
                    Workload::Recording(recording) => recording.drive(driver, run),
                }
            }
            (Kind::Live(make), Workload::Requests(requests)) if plain => {
                demand(requests, make()?, run, watch.map)
            }
            (Kind::Belady, Workload::Requests(requests)) if plain => {
                demand(requests, Box::new(Belady::new(requests.future()?)), run, watch.map)
            }
            (Kind::Live(make), _) => engine::play(script, header, &Chooser::Live(make), run, watch),
            (Kind::Belady, _) => {
                let foresight =
                    self.foresight.get_or_init(|| Foresight::new(script, page_bytes).map(Arc::new));
                engine::play(
                    script,
                    header,
                    &Chooser::Oracle(Oracle::new(foresight.clone()?)),
                    run,
                    watch,
                )
            }
        }
    }
}

fn demand(
    requests: &Requests,
    policy: Box<dyn Policy>,
    run: &Run<'_>,
    mut map: Option<&mut PageMap>,
) -> Result<Counts> {
    let mut demand = Demand::new(policy, run, requests.origins());
    requests.each_block(|block| demand.play(block, &requests.contents.ids, map.as_deref_mut()))?;
    Ok(demand.finish(run))
}
