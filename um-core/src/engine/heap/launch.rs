//! Serving a launch: one merged lease on all that it names.

use super::{Argument, DEVICE};
use crate::backend::Span;
use crate::engine::placement::Need;
use crate::engine::pool::State;
use crate::engine::{Engine, Supply};
use crate::policy::Page;
use crate::{Access, Error, ErrorKind, Result};

impl Engine {
    pub(super) fn launch(
        &mut self,
        key: u64,
        uses: &[(Span, Access)],
        supply: &mut dyn Supply,
    ) -> Result<u64> {
        if self.heap.open {
            return Err(Error::new(ErrorKind::Conflict, "another launch is open; end it first"));
        }
        if !self.heap.paging {
            let pages = uses.iter().map(|(span, _)| self.numbers(span.clip(self.heap.span)));
            self.stats.requests += pages.map(|pages| pages.end - pages.start).sum::<u64>();
            return Ok(0);
        }
        self.list_arguments(key, uses);
        let pool = &mut self.pools[DEVICE.0];
        pool.turn = pool.turn.wrapping_add(1);
        let mut missing = 0;
        for &page in &self.heap.named {
            pool.edit(page, |slot| {
                missing += usize::from(!slot.listed && !slot.state.is_resident());
                (slot.pins, slot.listed) = (slot.pins + 1, true);
            });
            self.heap.queues.remove(page);
        }
        if self.heap.planned {
            self.note_launch();
        }
        if missing > 0 {
            self.forget_replaced();
        }
        let placed = self.place_named(missing, supply);
        let in_place = placed.inspect_err(|_| self.unpin_named())?;
        self.heap.open = true;
        self.mark_arguments_written(in_place);
        Ok(self.heap.named.iter().map(|page| self.table[*page].ready_at).max().unwrap_or(0))
    }

    /// Cuts the ranges into parts of blocks, and finds their pages. Pinned blocks need nothing.
    fn list_arguments(&mut self, key: u64, uses: &[(Span, Access)]) {
        let (heap, shift) = (&mut self.heap, self.page_shift);
        heap.arguments.clear();
        heap.named.clear();
        heap.forecast.begin_launch(key);
        for &(range, access) in uses.iter().filter(|(range, _)| !range.is_empty()) {
            for (&start, block) in heap.blocks.range_mut(..range.end).rev() {
                let span = Span { start, end: block.end }.clip(range);
                if !span.is_empty() && !block.pinned {
                    let numbers = span.start >> shift..((span.end - 1) >> shift) + 1;
                    let pages = (numbers.end - numbers.start) as usize;
                    heap.named.extend(self.table.touched(numbers).take(pages));
                    heap.arguments.push(Argument { span, access, pages });
                    if heap.planned {
                        heap.forecast.add_argument(&mut block.history, span.start, pages);
                    }
                }
                if start <= range.start {
                    break;
                }
            }
        }
    }

    /// Drops the pages that the launch replaces without reading, so that it is not fetched.
    fn forget_replaced(&mut self) {
        let arguments = &self.heap.arguments;
        let is_read = |span: Span| {
            let mut others = arguments.iter().filter(|other| other.access != Access::Overwrite);
            others.any(|other| !other.span.clip(span).is_empty())
        };
        let mut replaced = Vec::new();
        for argument in arguments.iter().filter(|argument| argument.access == Access::Overwrite) {
            let (span, page_bytes) = (argument.span, self.settings.page_bytes);
            let (start, end) =
                (span.start.next_multiple_of(page_bytes), span.end & !(page_bytes - 1));
            if start < end && !is_read(span) {
                replaced.push(Span { start, end });
            }
        }
        replaced.into_iter().for_each(|span| self.erase(span));
    }

    /// Maps every named page: in frames while they last, and the rest in place. Returns whether
    /// there is such a rest.
    ///
    /// Small arguments get frames first, as they tend to be the outputs. The other frames are
    /// spread evenly, so that the kernel keeps the link busy while it also reads device memory.
    fn place_named(&mut self, missing: usize, supply: &mut dyn Supply) -> Result<bool> {
        let mut absent = Vec::with_capacity(missing);
        let small_pages = self.pools[DEVICE.0].capacity / 8;
        let mut next = 0;
        for argument in 0..self.heap.arguments.len() {
            let pages = self.heap.arguments[argument].pages;
            for index in next..next + pages {
                let page = self.heap.named[index];
                if self.request(page) {
                    absent.push((pages > small_pages, page));
                }
            }
            next += pages;
        }
        let pool = &self.pools[DEVICE.0];
        let mut left = pool.capacity.saturating_sub(pool.held);
        if missing > left && !self.settings.in_place {
            return Err(self.too_large_for_device(DEVICE));
        }
        absent.sort_by_key(|(large, _)| *large);
        for class in absent.chunk_by(|a, b| a.0 == b.0) {
            let granted = class.len().min(left);
            left -= granted;
            for (index, &(_, page)) in class.iter().enumerate() {
                if index * granted % class.len() < granted {
                    self.fetch(page, Need::Lease, supply)?;
                }
            }
        }
        // These come last: with every frame in use, admission has left enough host pages.
        for &(_, page) in &absent {
            if self.slot(page, DEVICE).state == State::Absent {
                self.leave_on_host(page, DEVICE, supply)?;
                self.map(page, DEVICE);
            }
        }
        Ok(absent.iter().any(|(_, page)| !self.slot(*page, DEVICE).state.is_resident()))
    }

    /// Counts a launch's first request for a page. Returns whether it is one, and needs a frame.
    fn request(&mut self, page: Page) -> bool {
        let slot = self.slot(page, DEVICE);
        if !slot.listed {
            return false;
        }
        self.pools[DEVICE.0].edit(page, |slot| slot.listed = false);
        self.stats.requests += 1;
        let missed = !slot.state.is_resident();
        if !missed {
            self.hit(page, DEVICE);
        }
        if !self.heap.planned {
            let number = self.table[page].number;
            self.pools[DEVICE.0].call_prefetcher(|ahead| ahead.observe(number, missed));
        }
        missed
    }

    /// Gives a page a frame and fills it, or returns false.
    pub(super) fn fetch(
        &mut self,
        page: Page,
        need: Need,
        supply: &mut dyn Supply,
    ) -> Result<bool> {
        let loaded = self.load(page, DEVICE, need, supply)?;
        if loaded {
            self.map_and_fill(DEVICE, &[page]);
        }
        Ok(loaded)
    }

    fn mark_arguments_written(&mut self, some_in_place: bool) {
        let mut next = 0;
        for index in 0..self.heap.arguments.len() {
            let Argument { span, access, pages } = self.heap.arguments[index];
            let named = next..next + pages;
            next += pages;
            if !access.writes() {
                continue;
            }
            let span = self.whole_pages(span);
            if some_in_place {
                for (part, index) in span.split(self.settings.page_bytes).zip(named.clone()) {
                    self.mark_written(part, self.mapped_at(self.heap.named[index], DEVICE));
                }
            } else {
                self.mark_written(span, DEVICE.into());
            }
            if !self.heap.planned {
                self.report_dirty(span, true);
            }
            named.for_each(|index| self.release_outdated_host_page(self.heap.named[index]));
        }
    }

    pub(super) fn unpin_named(&mut self) {
        let pool = &mut self.pools[DEVICE.0];
        // Its kernel has not run yet, so a copy into its frames would have to wait.
        let kept_at = (self.heap.named.len() <= pool.pipelined_pages()).then_some(pool.turn);
        for &page in &self.heap.named {
            pool.edit(page, |slot| {
                slot.pins -= 1;
                slot.kept_at = kept_at.unwrap_or(slot.kept_at);
            });
        }
    }

    pub(super) fn end_launch(&mut self, supply: &mut dyn Supply) -> Result<u64> {
        if !std::mem::take(&mut self.heap.open) {
            return Ok(0);
        }
        self.unpin_named();
        if self.heap.planned {
            self.predict_named(supply);
        }
        for index in 0..self.heap.named.len() {
            let page = self.heap.named[index];
            if self.heap.tenants(page).live == 0 {
                self.vacate(page);
            }
        }
        match self.heap.planned {
            true => self.work_ahead(supply),
            false => self.look_ahead(DEVICE, self.heap.named.len(), supply),
        }
        Ok(0)
    }
}
