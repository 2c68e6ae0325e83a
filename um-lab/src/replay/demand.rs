//! Plain demand replay: a thin loop around a policy, with no prefetch and depth 0.
//!
//! It makes the calls that the engine would make, and a test holds its counts equal to the engine's.

use um_core::policy::{Page, Policy, Setting};
use um_core::{Error, ErrorKind, Result};

use super::{Counts, Run};
use crate::cost::Work;
use crate::report::PageMap;
use crate::trace::{MAX_PAGES, Request, Word};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Absent,
    Clean,
    Dirty,
}

pub(super) struct Demand {
    policy: Box<dyn Policy>,
    free: u64,
    pages: Vec<State>,
    counts: Counts,
    write_backs: u64,
}

impl Demand {
    pub fn new(mut policy: Box<dyn Policy>, run: &Run<'_>) -> Self {
        // No trace fills more, and policies may size their tables by it.
        let mut setting = Setting::new(run.capacity.min(MAX_PAGES) as usize);
        setting.seed = run.common.seed;
        policy.configure(setting);
        Self {
            policy,
            free: run.capacity,
            pages: Vec::new(),
            counts: Counts::default(),
            write_backs: 0,
        }
    }

    pub fn play(
        &mut self,
        block: &[Word],
        ids: &[u64],
        mut map: Option<&mut PageMap>,
    ) -> Result<()> {
        self.pages.resize(ids.len(), State::Absent);
        self.counts.requests += block.len() as u64;
        for request in block.iter().copied().map(Request) {
            let page = request.page();
            let missed = self.pages[page.index()] == State::Absent;
            let mut victim = None;
            if missed {
                self.counts.misses += 1;
                self.policy.miss(page);
                match self.free {
                    0 => victim = Some(self.evict()?),
                    _ => self.free -= 1,
                }
                self.pages[page.index()] = State::Clean;
                self.policy.insert(page);
            } else {
                self.policy.hit(page);
            }
            if request.is_write() {
                self.pages[page.index()] = State::Dirty;
            }
            if let Some(map) = &mut map {
                victim.into_iter().for_each(|victim| map.evict(ids[victim.index()]));
                map.request(ids[page.index()], missed);
            }
        }
        Ok(())
    }

    #[inline]
    fn evict(&mut self) -> Result<Page> {
        let resident =
            |page: Page| self.pages.get(page.index()).is_some_and(|state| *state != State::Absent);
        let answer = self.policy.victim(&resident);
        let victim = answer.filter(|page| resident(*page)).ok_or_else(|| wrong_victim(answer))?;
        self.policy.remove(victim);
        let state = std::mem::replace(&mut self.pages[victim.index()], State::Absent);
        self.write_backs += u64::from(state == State::Dirty);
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
