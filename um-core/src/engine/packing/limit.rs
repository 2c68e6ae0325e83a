//! Packed pages and the host limit.
//!
//! What the limit accepts is worked out for plain pages. So a host page is kept free for each packed
//! page that lacks one, and when anything else needs that room, every page is unpacked.

use super::DEVICE;
use super::copies::alone;
use super::shelves::Cell;
use crate::backend::Step;
use crate::engine::place::{Place, Places};
use crate::engine::placement::Need;
use crate::engine::pool::State;
use crate::engine::{Engine, Ranges, Supply};
use crate::policy::Page;
use crate::{Location, Result};

/// The host pages that packing one more page may take: for its head, its tail and its unpacking.
const PAGES_TO_PACK: usize = 3;
const SPARE_SHELVES: usize = 4;

impl Engine {
    pub(super) fn lacks_host_page(&self, page: Page) -> bool {
        !self.table[page].has_host_page && self.region_of(page).kind.has_host_pages()
    }

    /// Follows a page that has just got a host page, or given one up.
    pub(in crate::engine) fn count_unhoused(&mut self, page: Page) {
        if self.has_packed_copy(page) {
            match self.table[page].has_host_page {
                true => self.packing.unhoused -= 1,
                false => self.packing.unhoused += 1,
            }
        }
    }

    pub(in crate::engine) fn host_shelves(&self) -> usize {
        self.packing.on_host.count
    }

    pub(super) fn has_room_to_pack(&self) -> bool {
        self.has_room_beside_packed(self.packing.margin.saturating_add(PAGES_TO_PACK))
    }

    fn has_room_beside_packed(&self, pages: usize) -> bool {
        self.free_host_pages() >= self.packing.unhoused.saturating_add(pages)
    }

    /// Finds room on the host, on a new shelf if need be.
    pub(super) fn host_cell(&mut self, bytes: u64, supply: &mut dyn Supply) -> Option<Cell> {
        if let Some(cell) = self.packing.on_host.take(bytes) {
            return Some(cell);
        }
        let shelf = self.has_room_beside_packed(2).then(|| self.shelf_address(None))??;
        if supply.host_page(shelf).is_err() {
            self.packing.vacant.insert(shelf);
            return None;
        }
        self.host.pages += 1;
        self.packing.on_host.add(shelf);
        self.packing.on_host.take(bytes)
    }

    pub(super) fn release_empty_host_shelves(&mut self) {
        while let Some(shelf) = self.packing.on_host.remove_empty() {
            self.host.pages -= 1;
            self.outbox.push(Step::ReleaseHost(shelf));
            self.packing.vacant.insert(shelf);
        }
        if self.host.pages == 0 {
            self.packing.margin = 0;
        }
    }

    /// Drops the heads on the host of the pages that a view has made plain there.
    pub(super) fn follow_view(&mut self, ranges: &Ranges) {
        if self.host_shelves() == 0 {
            return;
        }
        for page in ranges.iter().flat_map(|(span, _)| self.touched(*span)).collect::<Vec<_>>() {
            let packed_only = |at: Places| at.contains(Place::Packed) && !at.contains(Place::Host);
            if !self.has_cell(page) && self.written_bytes(page, packed_only) == 0 {
                self.dissolve_copy(page, Location::Host);
            }
        }
        // Tails come and go, so some room is kept for them.
        let kept = SPARE_SHELVES + self.pools[DEVICE.0].capacity / 16;
        if (self.packing.on_host.free >> self.page_shift) as usize > kept {
            self.release_empty_host_shelves();
        }
    }

    /// Precedes the taking of this many host pages for anything but unpacking. It uses no page's
    /// frame, so it may come in the middle of a lease.
    pub(in crate::engine) fn make_way(
        &mut self,
        pages: usize,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let in_use = |engine: &Self| engine.pools[DEVICE.0].for_packing + engine.host_shelves() > 0;
        if pages == 0 || !in_use(self) || self.has_room_beside_packed(pages) {
            return Ok(());
        }
        let margin = self.packing.margin;
        self.release_empty_host_shelves();
        if self.has_room_beside_packed(pages) {
            return Ok(());
        }
        // A program that comes to the limit in each step must not pay for this each time.
        let margin = margin.max(self.packing.copies.len()).max(1).saturating_mul(2);
        while let Some((&number, _)) = self.packing.copies.first_key_value() {
            let page = self.table.touch(number);
            if self.written_bytes(page, alone) > 0 {
                self.commit(page, supply)?;
            }
            self.packing.displaced.extend(self.slot(page, DEVICE).parked.then_some(number));
            self.dissolve_copy(page, Location::Host);
        }
        while self.unmap_stage() {}
        self.release_empty_shelves();
        self.packing.margin = margin;
        Ok(())
    }

    /// Fills the frames that were shelves with pages that were parked there, so that the host holds
    /// no more than it would have with no packing.
    pub(super) fn return_displaced(&mut self, supply: &mut dyn Supply) {
        for number in std::mem::take(&mut self.packing.displaced) {
            let page = self
                .table
                .find(number)
                .filter(|page| self.slot(*page, DEVICE).state == State::Absent);
            if let Some(page) = page.filter(|_| !self.pools[DEVICE.0].spare.is_empty())
                && let Ok(true) = self.load(page, DEVICE, Need::Command, supply)
            {
                self.map_and_fill(DEVICE, &[page]);
            }
        }
    }
}
