//! The fences that the next user of some bytes must wait for.
//!
//! Hazards go by byte, whatever the location. A copy or a zeroing counts as a write, so it comes
//! after every earlier user of its bytes and before every later one.

use smallvec::SmallVec;

use super::page_hazards::PageHazards;
use crate::backend::{Fence, Span};
use crate::span_map::SpanMap;

pub(super) type Fences = SmallVec<[Fence; 4]>;

/// With this many readers of some bytes, and each time that doubles, those that have ended go.
const MANY_READERS: usize = 8;

#[derive(Clone, Default, PartialEq)]
struct Uses {
    writer: Option<Fence>,
    /// The last one of each lane.
    readers: SmallVec<[Fence; 1]>,
}

#[derive(Default)]
pub(super) struct Hazards {
    uses: SpanMap<Uses>,
    /// The number of runs after passed fences were last dropped.
    swept_len: usize,
    /// A program's heap has a table of its own.
    pub heap: Option<PageHazards>,
}

impl Hazards {
    /// Adds to `fences` those that a use of `span` must wait for, if it is made on `lane`.
    pub fn collect(&self, span: Span, writes: bool, lane: Option<u64>, fences: &mut Fences) {
        let own = |fence: &Fence| Some(fence.lane()) == lane;
        for (_, uses) in self.uses.stored(span) {
            // An earlier reader on this lane has already waited for the writer.
            let writer = uses.writer.iter().filter(|_| writes || !uses.readers.iter().any(own));
            for fence in writer.chain(uses.readers.iter().filter(|_| writes)) {
                // Repeats are nearly always near each other, and a missed one only costs a wait.
                if !own(fence) && !fences.iter().rev().take(8).any(|known| known == fence) {
                    fences.push(fence.clone());
                }
            }
        }
    }

    /// Every fence on `span`.
    pub fn all(&self, span: Span) -> Fences {
        let mut fences = Fences::new();
        self.add_all(span, &mut fences);
        fences
    }

    /// Adds those to `fences`.
    pub fn add_all(&self, span: Span, fences: &mut Fences) {
        match self.heap.as_ref().filter(|pages| pages.heap.region() == span.region()) {
            Some(pages) => pages.collect(span, fences),
            None => self.collect(span, true, None, fences),
        }
    }

    /// The heap's table, if `span` is in the heap.
    pub fn of_heap(&mut self, span: Span) -> Option<&mut PageHazards> {
        self.heap.as_mut().filter(|pages| pages.heap.region() == span.region())
    }

    /// Records the end of a lease. Calls must come in the order that their fences were made.
    pub fn released(&mut self, span: Span, wrote: bool, fence: &Fence) {
        if wrote {
            self.uses.set(span, Uses { writer: Some(fence.clone()), readers: SmallVec::new() });
        } else {
            let lane = fence.lane();
            self.uses.update(span, |uses| {
                uses.readers.retain(|reader| reader.lane() != lane);
                // Bytes that are only ever read would keep a fence for each stream that has been.
                if uses.readers.len() >= MANY_READERS && uses.readers.len().is_power_of_two() {
                    uses.readers.retain(|reader| !reader.has_passed());
                }
                uses.readers.push(fence.clone());
            });
        }
        self.sweep_if_grown();
    }

    /// Records that a page has got a frame with these last users. Outside the heap they count as
    /// readers, since a step fills any bytes of the frame before they are used.
    pub fn inherit(&mut self, page: Span, last_users: &[Fence]) {
        match self.of_heap(page) {
            Some(pages) => pages.inherit(page, last_users),
            None => self.uses.update(page, |uses| {
                let new = last_users.iter().filter(|user| uses.writer.as_ref() != Some(user));
                let new: Fences =
                    new.filter(|user| !uses.readers.contains(user)).cloned().collect();
                uses.readers.extend(new);
                // Bytes that no step fills would hand every fence on from frame to frame.
                if uses.readers.len() >= MANY_READERS {
                    uses.readers.retain(|reader| !reader.has_passed());
                }
            }),
        }
    }

    /// Records a step that came after `implied`. Readers that ended while it started remain.
    pub fn stepped(&mut self, span: Span, fence: &Fence, implied: &[Fence]) {
        if let Some(pages) = self.of_heap(span) {
            return pages.stepped(span, fence, implied);
        }
        self.uses.update(span, |uses| {
            uses.writer = Some(fence.clone());
            uses.readers.retain(|reader| !implied.contains(reader));
        });
        self.sweep_if_grown();
    }

    pub fn clear(&mut self, span: Span) {
        self.uses.clear(span);
        self.heap.take_if(|pages| pages.heap == span);
    }

    fn sweep_if_grown(&mut self) {
        if self.uses.len() > 2 * self.swept_len + 1024 {
            self.uses.sweep(|uses| {
                uses.writer.take_if(|writer| writer.has_passed());
                uses.readers.retain(|reader| !reader.has_passed());
            });
            self.swept_len = self.uses.len();
        }
    }
}

pub(super) fn wait_for(fences: &[Fence]) -> crate::Result<()> {
    fences.iter().try_for_each(|fence| fence.wait())
}
