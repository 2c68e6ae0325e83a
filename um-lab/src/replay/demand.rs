//! Plain demand replay: a thin loop around a policy, with no prefetch and depth 0.
//!
//! It makes the calls that the engine would make, and a test holds its counts equal to the engine's.

use um_core::Result;
use um_core::engine::Origins;
use um_core::policy::demand::{Frames, Tally};
use um_core::policy::{Policy, Setting};

use super::run::Run;
use crate::cost::Work;
use crate::outcome::Counts;
use crate::report::PageMap;
use crate::trace::{MAX_PAGES, Request, Word};

pub(super) struct Demand {
    policy: Box<dyn Policy>,
    frames: Frames,
    /// If the ids have been replaced: the way back, and the trace's own ids.
    origins: Option<(Origins, Vec<u64>)>,
    counts: Counts,
    write_backs: u64,
    /// How many more requests are left out of the counts.
    warm_up: u64,
}

impl Demand {
    pub fn new(mut policy: Box<dyn Policy>, run: &Run<'_>, origins: Option<Origins>) -> Self {
        // No trace fills more, and policies may size their tables by it.
        let mut setting = Setting::new(run.capacity.min(MAX_PAGES) as usize);
        setting.seed = run.common.seed;
        policy.configure(setting);
        Self {
            policy,
            frames: Frames::new(run.capacity),
            origins: origins.map(|origins| (origins, Vec::new())),
            counts: Counts::default(),
            write_backs: 0,
            warm_up: run.common.warm_up,
        }
    }

    pub fn play(
        &mut self,
        mut block: &[Word],
        ids: &[u64],
        mut map: Option<&mut PageMap>,
    ) -> Result<()> {
        while self.warm_up > 0 && !block.is_empty() {
            let uncounted;
            (uncounted, block) = block.split_at(self.warm_up.min(block.len() as u64) as usize);
            self.serve(uncounted, ids, map.as_deref_mut())?;
            self.warm_up -= self.counts.requests;
            (self.counts, self.write_backs) = Default::default();
        }
        self.serve(block, ids, map)
    }

    fn serve(&mut self, block: &[Word], ids: &[u64], map: Option<&mut PageMap>) -> Result<()> {
        let Some(map) = map else { return self.count(block, ids).map(drop) };
        for &word in block {
            let tally = self.count(&[word], ids)?;
            tally.victim.into_iter().for_each(|victim| map.evict(ids[victim.index()]));
            if tally.requests > 0 {
                map.request(ids[Request(word).page().index()], tally.misses > 0);
            }
        }
        Ok(())
    }

    fn count(&mut self, block: &[Word], ids: &[u64]) -> Result<Tally> {
        let mut ids = ids;
        if let Some((origins, own_ids)) = &mut self.origins {
            own_ids.extend(ids[own_ids.len()..].iter().map(|&id| origins(id).offset));
            ids = own_ids;
        }
        let tally = self.policy.serve_demand(&mut self.frames, block, ids)?;
        self.counts.requests += tally.requests;
        self.counts.misses += tally.misses;
        self.counts.evictions += tally.evictions;
        self.write_backs += tally.write_backs;
        Ok(tally)
    }

    pub fn finish(self, run: &Run<'_>) -> Counts {
        let (counts, page_bytes) = (self.counts, run.common.page_bytes);
        let work = Work {
            computed_bytes: counts.requests as f64 * page_bytes as f64,
            faults: counts.misses,
            remaps: counts.misses,
            copies: counts.misses + self.write_backs,
            bytes_to_device: counts.misses.saturating_mul(page_bytes),
            bytes_to_host: self.write_backs.saturating_mul(page_bytes),
        };
        let (cost, link) = (&run.common.cost, &run.common.cost.link);
        let counts = counts.with_serial(&work, cost);
        // A frame is remapped while its last page is being written back.
        let overlap = link.remap_seconds.min(page_bytes as f64 / link.to_host);
        Counts { seconds: counts.seconds - self.write_backs as f64 * overlap, ..counts }
    }
}
