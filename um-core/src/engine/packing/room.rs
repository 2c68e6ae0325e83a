//! Turning frames into shelves and back.

use super::DEVICE;
use super::copies::move_head;
use super::shelves::Cell;
use crate::Result;
use crate::backend::{Backing, Frame, RegionId, Span, Step, shelves_bytes};
use crate::engine::{Engine, Supply};

/// How many heads may be on their way to the host before the cell of the first is used again.
const COOLING: usize = 2;
/// After this many turns a copy to the host is taken to have ended.
const COOLING_TURNS: u32 = 32;
/// The shelves of each direction that the heads of a heap pass through, at most.
const STAGES: usize = 4;

impl Engine {
    /// An address for a new shelf: `wanted` if that is free.
    pub(super) fn shelf_address(&mut self, wanted: Option<Span>) -> Option<Span> {
        let (packing, page_bytes) = (&mut self.packing, self.settings.page_bytes);
        let vacant = wanted.and_then(|shelf| packing.vacant.take(&shelf));
        vacant.or_else(|| packing.vacant.pop_first()).or_else(|| {
            let offset = packing.addresses * page_bytes;
            (offset < shelves_bytes(page_bytes)).then(|| {
                packing.addresses += 1;
                RegionId::SHELVES.span(offset, page_bytes)
            })
        })
    }

    /// Makes a shelf of a spare frame.
    fn map_shelf(&mut self) -> Option<Span> {
        let id = self.pools[DEVICE.0].spare.last()?;
        let span = self.shelf_address(self.packing.last_shelves.get(&id).copied())?;
        let pool = &mut self.pools[DEVICE.0];
        pool.spare.pop();
        pool.for_packing += 1;
        pool.reconfigure();
        self.packing.frames.insert(span.start, id);
        let backing = vec![Backing::Frame(Frame { id, device: DEVICE, staged: false })];
        self.outbox.push(Step::Map { device: DEVICE, span, backing });
        Some(span)
    }

    fn unmap_shelf(&mut self, span: Span) {
        let id = self.packing.frames.remove(&span.start).expect("a shelf has a frame");
        let backing = vec![Backing::Frame(Frame { id, device: DEVICE, staged: false })];
        self.outbox.push(Step::Unmap { device: DEVICE, span, backing });
        self.packing.last_shelves.insert(id, span);
        self.packing.vacant.insert(span);
        let pool = &mut self.pools[DEVICE.0];
        pool.spare.push(id);
        pool.for_packing -= 1;
        pool.reconfigure();
    }

    /// Gives a spare frame over to packed pages, if there is one.
    pub(super) fn add_shelf(&mut self) -> bool {
        let shelf = self.map_shelf();
        shelf.inspect(|shelf| self.packing.on_device.add(*shelf));
        self.packing.starved &= shelf.is_none();
        shelf.is_some()
    }

    /// Notes that a cell is being copied to the host.
    pub(super) fn cool(&mut self, cell: Cell) {
        self.packing.cooling.push_back((cell, self.pools[DEVICE.0].turn));
        self.end_cooling(COOLING.min(self.pools[DEVICE.0].capacity / 32));
    }

    /// Frees cooling cells: those that have had their time, and all but the last `kept`.
    pub(super) fn end_cooling(&mut self, kept: usize) {
        let (packing, turn) = (&mut self.packing, self.pools[DEVICE.0].turn);
        while let Some((_, since)) = packing.cooling.front()
            && (packing.cooling.len() > kept || turn.wrapping_sub(*since) > COOLING_TURNS)
        {
            packing.on_device.recycle(packing.cooling.pop_front().unwrap_or_default().0);
        }
    }

    /// Frees cooling cells until one can be had, for a head that would wait for the link in any case.
    /// A page that left plain for want of a cell would come back plain, and take a shelf's frame.
    pub(super) fn hasten_cooling(&mut self, head: u64) {
        while !self.has_cells(head, 1) && !self.packing.cooling.is_empty() {
            self.end_cooling(self.packing.cooling.len() - 1);
        }
    }

    pub(super) fn take_cell(&mut self, bytes: u64) -> Option<Cell> {
        self.end_cooling(COOLING);
        self.packing.on_device.take(bytes)
    }

    /// Makes a spare frame of the emptiest shelf, if the others have room for its heads.
    pub(super) fn free_shelf(&mut self) -> bool {
        self.end_cooling(0);
        let Some(shelf) = self.packing.on_device.emptiest() else { return false };
        let mut cleared = self.packing.on_device.take_holes(shelf);
        while let Some((_, &page)) = self.packing.owners.range(shelf.start..shelf.end).next() {
            let head = self.copy_mut(page).head;
            let Some(cell) = self.packing.on_device.take(head) else { break };
            let old = self.take_own_cell(page);
            self.issue(page, move_head((&old, DEVICE.into()), (&cell, DEVICE.into()), head).into());
            self.give_cell(page, cell);
            self.packing.on_device.give_back(old);
            cleared.extend(self.packing.on_device.take_holes(shelf));
        }
        self.packing.on_device.give_back(cleared);
        self.packing.on_device.remove_empty().map(|shelf| self.unmap_shelf(shelf)).is_some()
    }

    /// Makes a spare frame of a shelf whatever that takes, even from pages that a lease has pinned.
    pub(in crate::engine) fn force_shelf_free(&mut self, supply: &mut dyn Supply) -> Result<bool> {
        if self.release_turning_frame() {
            return Ok(true);
        }
        while self.packing.on_device.count > 0 {
            if self.free_shelf() {
                return Ok(true);
            }
            let start = self.packing.on_device.emptiest().map_or(0, |shelf| shelf.start);
            let Some((_, &page)) = self.packing.owners.range(start..).next() else { break };
            self.give_up_cell(page, false, true, supply)?;
        }
        Ok(self.unmap_stage())
    }

    pub(super) fn unmap_stage(&mut self) -> bool {
        let longer = self.packing.staging.iter_mut().max_by_key(|stages| stages.len());
        longer.and_then(|stages| stages.pop_back()).map(|shelf| self.unmap_shelf(shelf)).is_some()
    }

    /// Takes from a heap the frames that its heads pass through, once its pages are known to pack.
    pub(super) fn set_up_staging(&mut self, supply: &mut dyn Supply) {
        let pool = &self.pools[DEVICE.0];
        let stages = (pool.capacity.saturating_sub(pool.held) / 64).clamp(1, STAGES);
        if pool.capacity < pool.held + 16 * stages || !self.has_room_to_pack() {
            return;
        }
        for direction in 0..2 {
            while self.packing.staging[direction].len() < stages {
                if self.add_frame(None, DEVICE, supply).is_ok()
                    && self.pools[DEVICE.0].spare.is_empty()
                {
                    let _ = self.evict_one(DEVICE, supply);
                }
                let Some(shelf) = self.map_shelf() else { return };
                self.packing.staging[direction].push_back(shelf);
            }
        }
    }

    /// Gives back the shelves that hold nothing.
    pub(super) fn release_empty_shelves(&mut self) {
        self.end_cooling(0);
        while self.packing.copies.is_empty() && self.release_turning_frame() {}
        while let Some(shelf) = self.packing.on_device.remove_empty() {
            self.unmap_shelf(shelf);
        }
        while !self.heap.exists() && self.unmap_stage() {}
        self.release_empty_host_shelves();
    }
}
