//! The fences that the next user of a page of the program's heap must wait for.
//!
//! The program orders its own streams, so one launch never waits for another that shares its data.
//! It waits for the page's copies, for the frame's earlier users, and for those of a freed block.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::hazards::Fences;
use crate::backend::{Fence, Span};

/// With this many fences on a page, those that have passed go.
const MANY: usize = 8;

#[derive(Default)]
struct Uses {
    /// What a launch must wait for.
    before: Fences,
    /// The last launch of each lane since then. Each has waited for all of `before`.
    launches: SmallVec<[(u64, Fence); 1]>,
    /// The count of isolations when a launch last had the page, unless it has been mapped since.
    granted_at: Option<u64>,
}

impl Uses {
    /// Makes every later launch wait for the ones so far.
    fn close(&mut self) {
        if !self.launches.is_empty() {
            self.before = self.launches.drain(..).map(|(_, fence)| fence).collect();
        }
    }
}

pub(super) struct PageHazards {
    pub heap: Span,
    shift: u32,
    pages: FxHashMap<u64, Uses>,
    /// While a launch is open: the blocks that have been freed since it waited.
    freed: Option<Vec<Span>>,
    isolations: u64,
}

fn add(fences: &mut Fences, fence: &Fence) {
    // Repeats are nearly always near each other, and a missed one only costs a wait.
    if !fences.iter().rev().take(MANY).any(|known| known == fence) {
        fences.push(fence.clone());
    }
}

impl PageHazards {
    pub fn new(heap: Span, page_bytes: u64) -> Self {
        let pages = FxHashMap::default();
        Self { heap, shift: page_bytes.ilog2(), pages, freed: None, isolations: 0 }
    }

    fn each(&mut self, span: Span, mut visit: impl FnMut(&mut Uses)) {
        for part in span.split(1 << self.shift) {
            visit(self.pages.entry(part.start >> self.shift).or_default());
        }
    }

    /// Adds every fence on the pages of `span` to `fences`.
    pub fn collect(&self, span: Span, fences: &mut Fences) {
        let visit = |uses: &Uses| match uses.launches.is_empty() {
            true => uses.before.iter().for_each(|fence| add(fences, fence)),
            false => uses.launches.iter().for_each(|(_, fence)| add(fences, fence)),
        };
        if span.clip(self.heap) == self.heap {
            self.pages.values().for_each(visit);
        } else {
            let parts = span.split(1 << self.shift);
            parts.filter_map(|part| self.pages.get(&(part.start >> self.shift))).for_each(visit);
        }
    }

    /// Adds to `fences` those that a launch on `lane` must wait for. Returns whether some of the
    /// pages may lack access, after an isolation or a new mapping.
    pub fn open(&mut self, span: Span, lane: u64, fences: &mut Fences) -> bool {
        self.freed.get_or_insert_default();
        let (isolations, mut revoked) = (self.isolations, false);
        self.each(span, |uses| {
            revoked |= uses.granted_at != Some(isolations);
            if !uses.launches.iter().any(|(known, _)| *known == lane) {
                let foreign = uses.before.iter().filter(|fence| fence.lane() != lane);
                foreign.for_each(|fence| add(fences, fence));
            }
        });
        revoked
    }

    /// Notes that the pages have their access.
    pub fn granted(&mut self, span: Span) {
        let isolations = self.isolations;
        self.each(span, |uses| uses.granted_at = Some(isolations));
    }

    pub fn isolated(&mut self) {
        self.isolations += 1;
    }

    /// Records a launch that has waited as [`open`](Self::open) said.
    pub fn launched(&mut self, span: Span, fence: &Fence) {
        let lane = fence.lane();
        self.each(span, |uses| match uses.launches.iter_mut().find(|(known, _)| *known == lane) {
            Some((_, last)) => last.clone_from(fence),
            None => {
                uses.launches.push((lane, fence.clone()));
                if uses.launches.len() >= MANY && uses.launches.len().is_power_of_two() {
                    uses.launches.retain(|(known, last)| *known == lane || !last.has_passed());
                }
            }
        });
    }

    /// Ends the open launch.
    pub fn close(&mut self) {
        self.freed.take().into_iter().flatten().for_each(|block| self.free(block));
    }

    pub fn free(&mut self, block: Span) {
        match &mut self.freed {
            Some(later) => later.push(block),
            None => self.each(block, Uses::close),
        }
    }

    /// Records that a page has got a frame with these last users.
    pub fn inherit(&mut self, page: Span, last_users: &[Fence]) {
        self.each(page, |uses| {
            uses.close();
            uses.granted_at = None;
            last_users.iter().for_each(|fence| add(&mut uses.before, fence));
            if uses.before.len() >= MANY {
                uses.before.retain(|fence| !fence.has_passed());
            }
        });
    }

    /// Records a step that came after `implied`.
    pub fn stepped(&mut self, span: Span, fence: &Fence, implied: &[Fence]) {
        self.each(span, |uses| {
            uses.close();
            uses.before.retain(|earlier| !implied.contains(earlier));
            uses.before.push(fence.clone());
        });
    }
}
