//! Allocating, freeing and pinning the heap's blocks.

use smallvec::SmallVec;

use super::{Block, DEVICE};
use crate::backend::Span;
use crate::engine::placement::Need;
use crate::engine::pool::State;
use crate::engine::table::grown;
use crate::engine::{Engine, Supply};
use crate::policy::Page;
use crate::{Error, ErrorKind, Result, format_size};

impl Engine {
    pub(super) fn allocate_block(&mut self, span: Span, supply: &mut dyn Supply) -> Result<u64> {
        let heap = &self.heap;
        let before = heap.blocks.range(..span.end).next_back();
        if span.is_empty()
            || span.clip(heap.span) != span
            || before.is_some_and(|(_, block)| block.end > span.start)
        {
            return Err(Error::invalid(format!("{span:?} is not a free part of the heap")));
        }
        let numbers = self.numbers(span);
        let (mut fresh, mut resident, mut ready_at) = (numbers.end - numbers.start, 0, 0);
        for page in self.table.touched(numbers.clone()) {
            fresh -= u64::from(heap.tenants(page).live > 0);
            resident += u64::from(self.slot(page, DEVICE).state.is_resident());
            ready_at = ready_at.max(self.table[page].ready_at);
        }
        self.admit(fresh)?;
        if resident < numbers.end - numbers.start {
            for number in numbers.clone() {
                if self.table.find(number).is_none() {
                    let page = self.table.touch(number);
                    self.heap.pages.push(page);
                }
            }
            if !self.heap.paging {
                self.map_while_it_fits(span, supply)?;
                ready_at = self.ready_at(span);
            }
        }
        let heap = &mut self.heap;
        for page in self.table.touched(numbers) {
            grown(&mut heap.tenants, page).live += 1;
            heap.queues.note_tenant(page);
        }
        heap.live_pages += fresh as usize;
        let block = Block { end: span.end, pinned: false, history: heap.forecast.new_block() };
        heap.blocks.insert(span.start, block);
        Ok(if heap.paging { 0 } else { ready_at })
    }

    /// Gives the pages frames, and starts paging if those run out.
    fn map_while_it_fits(&mut self, span: Span, supply: &mut dyn Supply) -> Result<()> {
        let (mut loaded, mut fits) = (Vec::new(), Ok(true));
        for page in self.touched(span) {
            if !self.slot(page, DEVICE).state.is_resident() {
                fits = self.load(page, DEVICE, Need::Command, supply);
                if !matches!(fits, Ok(true)) {
                    break;
                }
                self.pools[DEVICE.0].edit(page, |slot| slot.prefetched = false);
                loaded.push(page);
            }
        }
        loaded.into_iter().for_each(|page| self.map(page, DEVICE));
        if !fits? {
            self.start_paging();
        }
        Ok(())
    }

    /// Makes the heap page from now on, as it does by itself when it first exceeds the budget. No
    /// launch has said what it wrote, so every block so far counts as written.
    pub fn start_paging(&mut self) {
        if self.heap.span.is_empty() || std::mem::replace(&mut self.heap.paging, true) {
            return;
        }
        for page in self.heap.pages.clone() {
            self.restate(page, DEVICE);
            match self.heap.tenants(page).live {
                0 => self.vacate(page),
                _ => self.mark_written(self.page_bytes(page), DEVICE.into()),
            }
        }
    }

    fn block_mut(&mut self, span: Span) -> Result<&mut Block> {
        let block = self.heap.blocks.get_mut(&span.start).filter(|block| block.end == span.end);
        block.ok_or_else(|| Error::invalid(format!("{span:?} is not a block of the heap")))
    }

    pub(super) fn free_block(&mut self, span: Span) -> Result<u64> {
        let pinned = self.block_mut(span)?.pinned;
        self.heap.blocks.remove(&span.start);
        let (numbers, heap) = (self.numbers(span), &mut self.heap);
        let mut changed = SmallVec::<[Page; 16]>::new();
        for page in self.table.touched(numbers) {
            let tenants = &mut heap.tenants[page.index()];
            tenants.live -= 1;
            tenants.pinned -= u32::from(pinned);
            heap.live_pages -= usize::from(tenants.live == 0);
            heap.pinned_pages -= usize::from(pinned && tenants.pinned == 0);
            if heap.paging && (pinned || tenants.live == 0) {
                changed.push(page);
            }
        }
        if pinned {
            changed.iter().for_each(|&page| self.restate(page, DEVICE));
            changed.retain(|page| self.heap.tenants(*page).live == 0);
        }
        if let (Some(&first), Some(&last)) = (changed.first(), changed.last()) {
            self.erase(Span { end: self.page_span(last).end, ..self.page_span(first) });
        }
        for page in changed {
            if self.slot(page, DEVICE).pins == 0 {
                self.vacate(page);
            }
        }
        Ok(0)
    }

    /// Acts on a page's having no block left.
    pub(super) fn vacate(&mut self, page: Page) {
        if self.slot(page, DEVICE).state == State::InPlace {
            self.unmap(page, DEVICE);
        }
        self.release_host_page(page);
        self.note_vacancy(page);
    }

    pub(super) fn pin_block(&mut self, span: Span, supply: &mut dyn Supply) -> Result<u64> {
        if self.block_mut(span)?.pinned {
            return Ok(self.ready_at(span));
        }
        let (pages, pool) = (self.touched(span), &self.pools[DEVICE.0]);
        let more = pages.iter().filter(|page| self.heap.tenants(**page).pinned == 0).count();
        if self.heap.paging {
            if pages.iter().any(|&page| pool.slot(page).pins > 0 && !pool.slot(page).is_held()) {
                let message = "the block cannot be pinned while a launch uses it in place";
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            let unheld = pages.iter().filter(|page| !pool.slot(**page).is_held()).count();
            if pool.held + unheld > pool.capacity || !self.load_all(&pages, supply)? {
                return Err(self.cannot_pin(span));
            }
            self.mark_written(self.whole_pages(span), DEVICE.into());
            pages.iter().for_each(|&page| self.release_outdated_host_page(page));
        }
        self.block_mut(span)?.pinned = true;
        self.heap.pinned_pages += more;
        for page in pages {
            self.heap.tenants[page.index()].pinned += 1;
            self.restate(page, DEVICE);
        }
        Ok(self.ready_at(span))
    }

    /// Gives frames to all of these pages at once, or returns false.
    fn load_all(&mut self, pages: &[Page], supply: &mut dyn Supply) -> Result<bool> {
        for &page in pages {
            self.pools[DEVICE.0].edit(page, |slot| slot.pins += 1);
            self.heap.queues.remove(page);
        }
        let loaded = pages.iter().try_fold(true, |all, &page| {
            let resident = self.slot(page, DEVICE).state.is_resident();
            Ok(all && (resident || self.fetch(page, Need::Command, supply)?))
        });
        pages.iter().for_each(|&page| self.pools[DEVICE.0].edit(page, |slot| slot.pins -= 1));
        loaded
    }

    fn cannot_pin(&self, span: Span) -> Error {
        let size = |pages: usize| format_size((pages as u64) << self.page_shift);
        Error::new(
            ErrorKind::OutOfDeviceMemory,
            format!(
                "cannot keep {} more on the device: {} of the budget of {} is pinned",
                format_size(span.len()),
                size(self.heap.pinned_pages),
                size(self.pools[DEVICE.0].capacity),
            ),
        )
    }
}
