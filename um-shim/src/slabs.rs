//! Small allocations, kept in a few pages that never leave the device.
//!
//! Most launches name a scalar or two. Leaving those out of leases makes a launch cheaper and a
//! step easier to foresee, and the state that libraries reach by hidden pointers is mostly small.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::abi::Address;

/// CUDA's allocations start at a multiple of this.
pub const ALIGNMENT: u64 = 512;
/// An allocation is small if it is this part of a page, and the slabs take this part of the budget.
const SHARE: u64 = 16;

pub struct Slabs {
    page_bytes: u64,
    /// How many more pages they may take.
    allowance: u64,
    unused: Range<Address>,
    /// By size.
    freed: FxHashMap<u64, Vec<Address>>,
}

impl Slabs {
    pub fn new(first: Range<Address>, budget: u64) -> Self {
        let page_bytes = first.end - first.start;
        let allowance = (budget / SHARE / page_bytes).saturating_sub(1);
        Self { page_bytes, allowance, unused: first, freed: FxHashMap::default() }
    }

    /// Room for `bytes`, if that is small and there is some. `new_page` gives a pinned page.
    pub fn take(
        &mut self,
        bytes: u64,
        new_page: impl FnOnce() -> Option<Address>,
    ) -> Option<Range<Address>> {
        if bytes >= self.page_bytes / SHARE {
            return None;
        }
        // Four sizes to each doubling.
        let size = bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(ALIGNMENT));
        if let Some(start) = self.freed.get_mut(&size).and_then(Vec::pop) {
            return Some(start..start + size);
        }
        if self.unused.end - self.unused.start < size {
            let allowance = self.allowance.checked_sub(1)?;
            let page = new_page()?;
            (self.allowance, self.unused) = (allowance, page..page + self.page_bytes);
        }
        self.unused.start += size;
        Some(self.unused.start - size..self.unused.start)
    }

    pub fn give_back(&mut self, room: Range<Address>) {
        self.freed.entry(room.end - room.start).or_default().push(room.start);
    }
}
