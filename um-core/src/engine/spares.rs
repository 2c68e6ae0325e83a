//! One device's frames that have no page, and the frame that each freed page had.
//!
//! A back end keeps a freed page's mapping. So a program that allocates and frees in a loop makes no
//! mapping call, as long as each address gets its old frame back.

use std::ops::Range;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Spares {
    frames: Vec<u32>,
    /// Where each frame is in `frames`.
    positions: FxHashMap<u32, usize>,
    /// By page number.
    former: FxHashMap<u64, u32>,
}

impl Spares {
    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn push(&mut self, frame: u32) {
        self.positions.insert(frame, self.frames.len());
        self.frames.push(frame);
    }

    pub fn last(&self) -> Option<u32> {
        self.frames.last().copied()
    }

    /// Takes the frame that came last.
    pub fn pop(&mut self) -> Option<u32> {
        self.frames.pop().inspect(|frame| _ = self.positions.remove(frame))
    }

    /// Notes the frame that a page had when its data ended.
    pub fn remember(&mut self, page: u64, frame: u32) {
        self.former.insert(page, frame);
    }

    pub fn forget(&mut self, pages: Range<u64>) {
        self.former.retain(|page, _| !pages.contains(page));
    }

    /// Whether the page's old frame has gone to another. The two would go on taking it from each
    /// other, so the page is worth a new frame.
    pub fn is_displaced(&self, page: u64) -> bool {
        self.former.get(&page).is_some_and(|frame| !self.positions.contains_key(frame))
    }

    /// Takes the page's old frame if that is here, and otherwise the one that came last.
    pub fn take(&mut self, page: u64) -> Option<u32> {
        let own = self.former.remove(&page).and_then(|frame| self.positions.remove(&frame));
        let Some(position) = own else { return self.pop() };
        let frame = self.frames.swap_remove(position);
        self.frames.get(position).map(|moved| self.positions.insert(*moved, position));
        Some(frame)
    }
}
