//! What pages come to when packed: guessed from their neighbours, and learned late.
//!
//! Until a page near it is known to pack, a page is only sampled, which changes no decision. So data
//! that does not pack is paged exactly as it is with packing off.

use std::collections::{BTreeMap, VecDeque};

use super::DEVICE;
use crate::Result;
use crate::backend::{AWAITED_SIZES, PackStep, RegionId};
use crate::engine::Engine;
use crate::engine::late::{Awaited as Outcome, Due, Subject};
use crate::policy::Page;

/// A page that comes to more than this many 32nds of its size is not worth packing.
const WORTHWHILE: u64 = 29;
/// After each poor sample, twice as many evictions pass before the next, up to this many.
const WIDEST_GAP: u32 = 64;
/// A size is due after this many leases or launches at the latest. A program is seldom that far
/// ahead of its device.
const PATIENCE: u32 = 2048;

struct Awaited {
    ticket: u64,
    number: u64,
    ready_at: u64,
    /// The pool's turn when it was asked for, and how many turns later it is due.
    asked_at: u32,
    patience: u32,
}

#[derive(Default)]
pub(super) struct Sizes {
    /// The last size of some pages, by their number.
    known: BTreeMap<u64, u64>,
    /// Oldest first. The first `due` of them have been required.
    awaited: VecDeque<Awaited>,
    due: usize,
    pub has_seen_packing: bool,
    gap: u32,
    unsampled: u32,
}

impl Sizes {
    pub fn forget(&mut self, number: u64) {
        self.known.remove(&number);
    }
}

impl Engine {
    fn can_ask_size(&self) -> bool {
        let oldest = self.packing.sizes.awaited.front();
        oldest.is_none_or(|oldest| self.late.last_ticket() - oldest.ticket + 1 < AWAITED_SIZES)
    }

    /// The unit of room on shelves. The directory of a packed page fits in one.
    pub(super) fn grain(&self) -> u64 {
        let page_bytes = self.settings.page_bytes;
        (page_bytes / 256).max(page_bytes.div_ceil(8).min(128))
    }

    pub(super) fn is_worthwhile(&self, size: u64) -> bool {
        size <= self.settings.page_bytes / 32 * WORTHWHILE
    }

    /// The last size of the page, or of the nearest one in its region that has had one.
    fn nearest_size(&self, page: Page) -> Option<u64> {
        let (known, number) = (&self.packing.sizes.known, self.table[page].number);
        let region = self.numbers(self.region_of(page).span);
        let below = known.range(region.start..=number).next_back();
        let near = below.into_iter().chain(known.range(number..region.end).next());
        near.min_by_key(|(other, _)| other.abs_diff(number)).map(|(_, size)| *size)
    }

    /// The length of head to give a page, if it should be packed.
    pub(super) fn head_for(&self, page: Page) -> Option<u64> {
        let size = self.nearest_size(page).filter(|size| self.is_worthwhile(*size))?;
        let allowed = self.can_ask_size() && self.may_pack(page) && self.has_room_to_pack();
        allowed.then(|| (size + self.settings.page_bytes / 512).next_multiple_of(self.grain()))
    }

    /// Now and then samples a page that is leaving its frame plain.
    pub(super) fn sample(&mut self, page: Page) {
        let (span, nearest) = (self.page_span(page), self.nearest_size(page));
        let in_frame = self.written_bytes(page, |at| at.contains(DEVICE));
        if nearest.is_some_and(|size| self.is_worthwhile(size))
            || in_frame < span.len() / 2
            || !self.has_room_to_pack()
            || !self.can_ask_size()
        {
            return;
        }
        let sizes = &mut self.packing.sizes;
        sizes.unsampled += 1;
        let in_region =
            |other: &Awaited| RegionId::of(other.number << self.page_shift) == span.region();
        let first = nearest.is_none() && !sizes.awaited.iter().any(in_region);
        if !first && (nearest.is_none() || sizes.unsampled < sizes.gap) {
            return;
        }
        (sizes.unsampled, sizes.gap) = (0, (2 * sizes.gap).clamp(4, WIDEST_GAP));
        // The first is awaited at once: nothing is packed without it.
        let patience = match (first, self.heap.holds(span.start)) {
            (true, _) => 0,
            (false, true) => PATIENCE,
            (false, false) => 4 * sizes.gap,
        };
        self.ask_size(page, patience, |ticket| PackStep::Sample { page: span, ticket });
    }

    /// Issues a step that finds a page's size, and returns its ticket.
    pub(super) fn ask_size(
        &mut self,
        page: Page,
        patience: u32,
        step: impl FnOnce(u64) -> PackStep,
    ) -> u64 {
        let ticket = self.late.expect(Outcome::Size);
        self.issue(page, step(ticket).into());
        let (number, asked_at) = (self.table[page].number, self.pools[DEVICE.0].turn);
        let patience = patience.min(PATIENCE);
        let ready_at = self.table[page].ready_at;
        self.packing.sizes.awaited.push_back(Awaited {
            ticket,
            number,
            ready_at,
            asked_at,
            patience,
        });
        ticket
    }

    pub(in crate::engine) fn due_size(&self, ticket: u64) -> Option<Due> {
        let size = self.packing.sizes.awaited.iter().find(|size| size.ticket == ticket)?;
        let (ready_at, page) = (size.ready_at, self.span_of_number(size.number));
        Some(Due { ticket, ready_at, page, subject: Subject::Size })
    }

    /// Requires the sizes that have been awaited for long enough. Each packed page holds a tail until
    /// then, so there is a limit to their number too.
    pub(super) fn require_sizes(&mut self) {
        let (pool, sizes) = (&self.pools[DEVICE.0], &mut self.packing.sizes);
        let excess = sizes.awaited.len().saturating_sub((pool.capacity / 8).clamp(2, 256));
        let is_late = |size: &Awaited| pool.turn.wrapping_sub(size.asked_at) >= size.patience;
        let due = sizes.awaited.iter().rposition(is_late).map_or(0, |last| last + 1).max(excess);
        while sizes.due < due {
            self.late.require(sizes.awaited[sizes.due].ticket);
            sizes.due += 1;
        }
    }

    /// Takes in the size that a step found. One that is not awaited changes nothing.
    pub(in crate::engine) fn learn_size(&mut self, ticket: u64, size: u64) -> Result<u64> {
        let sizes = &mut self.packing.sizes;
        let Some(index) = sizes.awaited.iter().position(|size| size.ticket == ticket) else {
            return Ok(0);
        };
        self.late.take(ticket);
        sizes.due -= usize::from(index < sizes.due);
        let number = sizes.awaited.remove(index).expect("it was just found").number;
        let size = size.clamp(1, self.settings.page_bytes + self.grain());
        if let Some(page) = self.table.find(number) {
            self.packing.sizes.known.insert(number, size);
            self.fit_copy(page, ticket, size);
        }
        if self.is_worthwhile(size) {
            (self.packing.sizes.gap, self.packing.sizes.has_seen_packing) = (0, true);
        }
        Ok(0)
    }
}
