//! Plain demand replay: a thin loop around a policy, with no prefetch and depth 0.
//!
//! It makes the calls that the engine would make, and a test holds its counts equal to the engine's.

use um_core::engine::Origins;
use um_core::policy::{Origin, Page, Policy, Setting};
use um_core::{Error, ErrorKind, Result};

use super::run::Run;
use crate::cost::Work;
use crate::outcome::Counts;
use crate::report::PageMap;
use crate::trace::{MAX_PAGES, Request, Word};

/// The policy hears of this many requests at a time, some groups before their turn.
const GROUP: usize = 12;

/// A bit for each page, so that a million pages stay in the processor's cache.
#[derive(Default)]
struct Bits(Vec<u64>);

impl Bits {
    fn has(&self, page: Page) -> bool {
        self.0.get(page.index() / 64).is_some_and(|word| word >> (page.index() % 64) & 1 != 0)
    }

    fn flip(&mut self, page: Page) {
        self.0[page.index() / 64] ^= 1 << (page.index() % 64);
    }
}

pub(super) struct Demand {
    policy: Box<dyn Policy>,
    free: u64,
    /// Where pages lay, if their ids have been replaced.
    origins: Option<Origins>,
    /// How many pages have been requested. They are numbered in that order.
    known: usize,
    resident: Bits,
    dirty: Bits,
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
            free: run.capacity,
            origins,
            known: 0,
            resident: Bits::default(),
            dirty: Bits::default(),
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

    fn serve(&mut self, block: &[Word], ids: &[u64], mut map: Option<&mut PageMap>) -> Result<()> {
        self.resident.0.resize(ids.len().div_ceil(64), 0);
        self.dirty.0.resize(ids.len().div_ceil(64), 0);
        self.counts.requests += block.len() as u64;
        for (at, request) in block.iter().copied().map(Request).enumerate() {
            if at % GROUP == 0
                && let Some(coming) = block[at..].first_chunk::<{ 3 * GROUP }>()
            {
                let group = |nth: usize| -> [Page; GROUP] {
                    std::array::from_fn(|at| Request(coming[nth * GROUP + at]).page())
                };
                self.policy.warm_further(&group(1));
                self.policy.warm(&group(2));
            }
            let page = request.page();
            if request.is_delete() {
                self.delete(page);
                continue;
            }
            let missed = !self.resident.has(page);
            let mut victim = None;
            if missed && page.index() == self.known {
                self.known += 1;
                let id = ids[page.index()];
                let origin = self.origins.as_ref().map_or(Origin::new(0, id), |of| of(id));
                self.policy.locate(page, origin);
            }
            if request.is_write() {
                self.policy.will_write(page);
            }
            if missed {
                self.counts.misses += 1;
                self.policy.miss(page);
                match self.free {
                    0 => victim = Some(self.evict()?),
                    _ => self.free -= 1,
                }
                self.resident.flip(page);
                self.policy.insert(page);
            } else {
                self.policy.hit(page);
            }
            if request.is_write() && !self.dirty.has(page) {
                self.dirty.flip(page);
                self.policy.mark_dirty(page, true);
            }
            if let Some(map) = &mut map {
                victim.into_iter().for_each(|victim| map.evict(ids[victim.index()]));
                map.request(ids[page.index()], missed);
            }
        }
        Ok(())
    }

    /// Frees the page's frame, with nothing copied back.
    #[cold]
    fn delete(&mut self, page: Page) {
        self.counts.requests -= 1;
        if self.resident.has(page) {
            self.policy.remove(page);
            self.resident.flip(page);
            self.free += 1;
        }
        if self.dirty.has(page) {
            self.dirty.flip(page);
        }
    }

    #[inline]
    fn evict(&mut self) -> Result<Page> {
        let resident = |page| self.resident.has(page);
        let answer = self.policy.victim(&resident);
        let victim = answer.filter(|page| resident(*page)).ok_or_else(|| wrong_victim(answer))?;
        self.policy.remove(victim);
        self.resident.flip(victim);
        if self.dirty.has(victim) {
            self.dirty.flip(victim);
            self.write_backs += 1;
        }
        self.counts.evictions += 1;
        Ok(victim)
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

#[cold]
fn wrong_victim(answer: Option<Page>) -> Error {
    let named = match answer {
        Some(page) => format!("page {}, which is not resident", page.index()),
        None => "no page, though the device is full".to_owned(),
    };
    Error::new(ErrorKind::Policy, format!("asked for a victim, it named {named}"))
}
