//! The inputs that open nothing: regions, explicit moves, discarding, freeing and the budget.

use super::content::Content;
use super::place::Place;
use super::placement::Need;
use super::pool::{Slot, State};
use super::{Engine, Region, RegionKind, Supply, frames_in};
use crate::backend::{Frame, RegionId, Span, Step};
use crate::policy::Page;
use crate::{Access, Device, Error, ErrorKind, Location, Result, format_size};

impl Engine {
    pub(super) fn reserve(&mut self, id: RegionId, bytes: u64, kind: RegionKind) -> Result<u64> {
        let taken = self.settings.pack && id == RegionId::SHELVES;
        if taken
            || id.0 >= RegionId::COUNT
            || bytes > RegionId::MAX_BYTES
            || self.regions.contains_key(&id)
        {
            return Err(Error::invalid(format!("region {} cannot take {bytes} bytes", id.0)));
        }
        if let RegionKind::AlwaysMapped(device) = kind {
            self.pool(device)?;
        }
        let span = id.span(0, bytes);
        self.regions.insert(id, Region { span, kind });
        self.homes += usize::from(!kind.is_arena());
        if let RegionKind::WritableFile { blank } = kind {
            self.begin_file(span, blank);
        } else if !kind.has_host_pages() {
            self.content.set(span, Content::only_at(Location::Host));
        }
        Ok(0)
    }

    pub(super) fn unreserve(&mut self, id: RegionId) -> Result<u64> {
        let Some(&Region { span, kind }) = self.regions.get(&id) else {
            return Err(Error::invalid(format!("there is no region {}", id.0)));
        };
        if self.heap.is_region(id) {
            self.end_heap();
        }
        let ready_at = self.free(span, span)?;
        let numbers = self.numbers(span);
        self.pools.iter_mut().for_each(|pool| pool.spare.forget(numbers.clone()));
        self.regions.remove(&id);
        self.homes -= usize::from(!kind.is_arena());
        if matches!(kind, RegionKind::WritableFile { .. }) {
            self.end_file();
        }
        Ok(ready_at)
    }

    pub(super) fn free(&mut self, span: Span, vacant: Span) -> Result<u64> {
        self.check_span(span)?;
        self.check_conflict(span, Access::Write)?;
        self.erase(span);
        self.hints.clear(span);
        self.end_buffers(span);
        self.declare_dead(span);
        let mut ready_at = 0;
        for page in self.touched(span) {
            self.conceal(page);
            let bytes = self.page_bytes(page);
            let unused = bytes.clip(vacant) == bytes && self.users.stored(bytes).next().is_none();
            if unused {
                self.erase(bytes);
                self.devices().for_each(|device| self.unmap_dead(page, device));
                self.release_host_page(page);
                self.forget_on_host(page);
                self.forget(page);
            } else {
                self.rank_again(page);
                self.devices().for_each(|device| self.restate(page, device));
            }
            ready_at = ready_at.max(self.table[page].ready_at);
        }
        Ok(ready_at)
    }

    /// Unmaps a page whose data has ended. Its address gets the same frame again if it can.
    fn unmap_dead(&mut self, page: Page, device: Device) {
        let slot = self.slot(page, device);
        if slot.state.is_resident() {
            self.pools[device.0].spare.remember(self.table[page].number, slot.frame);
        }
        self.unmap(page, device);
    }

    /// Tells a driver that pages by itself which pages on its devices it need not keep.
    fn declare_dead(&mut self, cleared: Span) {
        if !self.settings.coherent {
            return;
        }
        for page in self.touched(cleared) {
            let span = self.page_span(page);
            let resident = self.devices().any(|device| self.slot(page, device).state.is_resident());
            if resident && span.clip(cleared) == span && self.region_of(page).kind.has_host_pages()
            {
                self.issue(page, Step::Discard { span });
            }
        }
    }

    fn forget(&mut self, page: Page) {
        self.forget_packing(page);
        for pool in &mut self.pools {
            pool.edit(page, |slot| *slot = Slot::default());
            pool.consult(|policy, _| policy.forget(page));
        }
        self.last_faults.retain(|spared| *spared != page);
        self.table.forget(page);
    }

    pub(super) fn discard(&mut self, span: Span) -> Result<u64> {
        self.check_use(span, Access::Write)?;
        self.erase(span);
        self.declare_dead(span);
        for page in self.touched(span) {
            self.conceal(page);
            let bytes = self.page_bytes(page);
            if bytes.clip(span) == bytes {
                for device in self.devices() {
                    if self.standing(page, device) != State::Fixed {
                        self.unmap_dead(page, device);
                    }
                }
                if self.devices().all(|device| self.slot(page, device).state != State::InPlace) {
                    self.release_host_page(page);
                    self.drop_from_disk(page);
                }
            }
            self.rank_again(page);
            self.reclaim(page);
        }
        Ok(self.ready_at(span))
    }

    pub(super) fn prefetch(
        &mut self,
        span: Span,
        to: Location,
        supply: &mut dyn Supply,
    ) -> Result<u64> {
        self.check_location(to)?;
        match (self.check_span(span)?, to) {
            (RegionKind::AlwaysMapped(owner), Location::Device(device)) => {
                if owner != device {
                    return Err(Error::invalid(format!("the buffer is always mapped on {owner}")));
                }
                self.keep_mapped(span, device, true, supply)?;
            }
            (RegionKind::AlwaysMapped(owner), Location::Host) => {
                self.keep_mapped(span, owner, false, supply)?;
            }
            (_, Location::Device(device)) => {
                self.bring(span, device, Need::Command, supply)?;
            }
            (_, Location::Host) => {
                self.save(span, supply)?;
                self.read_early(self.numbers(span).take(self.host_capacity()), supply);
            }
        }
        Ok(self.ready_at(span))
    }

    /// Loads the pages of `span` from its start, as far as they fit. Returns whether all did.
    pub(super) fn bring(
        &mut self,
        span: Span,
        device: Device,
        need: Need,
        supply: &mut dyn Supply,
    ) -> Result<bool> {
        let mut numbers = self.numbers(span);
        let end = numbers.end;
        numbers.end = end.min(numbers.start + self.pools[device.0].capacity as u64);
        let mut complete = Ok(numbers.end == end);
        let fitting = Span { start: span.start, end: span.end.min(numbers.end << self.page_shift) };
        self.require_all_off_disk([fitting].into_iter(), device.into(), supply)?;
        // Pinned for the while, so that the later pages do not evict the earlier ones.
        let pages: Vec<Page> = numbers.map(|number| self.table.touch(number)).collect();
        pages.iter().for_each(|&page| self.pools[device.0].edit(page, |slot| slot.pins += 1));
        let (mut loaded, mut present) = (Vec::new(), Vec::new());
        for &page in &pages {
            let slot = self.slot(page, device);
            let outcome = if slot.state.is_resident() {
                self.prepare(page, device, supply).map(|()| present.push(page)).map(|()| true)
            } else if slot.state != State::Absent && slot.pins > 1 {
                continue;
            } else {
                self.load(page, device, need, supply)
                    .inspect(|&ok| loaded.extend(ok.then_some(page)))
            };
            if !matches!(outcome, Ok(true)) {
                complete = outcome;
                break;
            }
        }
        self.map_and_fill(device, &loaded);
        self.host.got_further = !loaded.is_empty();
        for page in present {
            self.conceal(page);
            self.fill(page, device.into());
        }
        pages.iter().for_each(|&page| self.pools[device.0].edit(page, |slot| slot.pins -= 1));
        complete
    }

    /// Copies to the host what only devices have of the pages of `span`, and nobody is writing.
    fn save(&mut self, span: Span, supply: &mut dyn Supply) -> Result<()> {
        for page in self.touched(span) {
            for (part, ()) in self.parts_without(self.page_bytes(page), |users| users.writing) {
                let unsaved = |content: &Content| {
                    content.written
                        && !content.at.contains(Place::Host)
                        && !content.at.contains(Place::Disk)
                };
                if self.content.stored(part).any(|(_, content)| unsaved(content)) {
                    self.commit(page, supply)?;
                    self.conceal(page);
                    self.copy_to_host(page, part, unsaved);
                }
            }
        }
        Ok(())
    }

    pub(super) fn evict_span(&mut self, span: Span, supply: &mut dyn Supply) -> Result<u64> {
        if matches!(self.check_span(span)?, RegionKind::AlwaysMapped(_)) {
            return self.prefetch(span, Location::Host, supply);
        }
        // Saving all first lets the copies of adjacent pages merge.
        if let Err(error) = self.save(span, supply)
            && !self.is_waiting_for_host()
        {
            return Err(error);
        }
        for device in self.devices() {
            for page in self.touched(span) {
                let slot = self.slot(page, device);
                let movable = slot.parked || !matches!(slot.state, State::Absent | State::Fixed);
                if slot.pins == 0 && movable {
                    self.note_host_request(page);
                    self.evict(page, device, supply)?;
                }
            }
        }
        Ok(self.ready_at(span))
    }

    /// Maps every page of an always-mapped range: in frames while they last if `on_device`, and
    /// otherwise in place. Unless the pages are absent, the caller has waited for the device.
    fn keep_mapped(
        &mut self,
        span: Span,
        device: Device,
        on_device: bool,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        for number in self.numbers(span) {
            let page = self.table.touch(number);
            let slot = self.slot(page, device);
            let absent = slot.state == State::Absent;
            let moved = if slot.pins > 0 && !absent || on_device && slot.state.is_resident() {
                false
            } else if on_device && self.load(page, device, Need::Command, supply)? {
                self.pools[device.0].edit(page, |slot| slot.prefetched = false);
                true
            } else if slot.state != State::InPlace {
                self.leave_on_host(page, device, supply)?;
                true
            } else {
                false
            };
            if moved {
                self.map(page, device);
            }
            self.reclaim(page);
        }
        Ok(())
    }

    /// Maps the pages of a new always-mapped buffer. Those that it shares stay where they are,
    /// since kernels may be using them.
    pub(super) fn allocate(&mut self, span: Span, supply: &mut dyn Supply) -> Result<u64> {
        let RegionKind::AlwaysMapped(device) = self.check_span(span)? else {
            self.begin_buffer(span);
            return Ok(0);
        };
        for part in span.split(self.settings.page_bytes) {
            let page = self.table.touch(part.start >> self.page_shift);
            if self.slot(page, device).state == State::Absent {
                self.keep_mapped(part, device, true, supply)?;
            } else {
                self.reclaim(page);
            }
        }
        Ok(self.ready_at(span))
    }

    pub(super) fn set_budget(
        &mut self,
        device: Device,
        bytes: u64,
        supply: &mut dyn Supply,
    ) -> Result<u64> {
        let held = self.pool(device)?.held;
        let capacity = frames_in(bytes, self.settings.page_bytes)?;
        if capacity < held {
            return Err(Error::new(
                ErrorKind::OutOfDeviceMemory,
                format!(
                    "a budget of {} is less than the {} that is leased, pinned or always mapped \
                     on {device}",
                    format_size(bytes),
                    format_size((held as u64) << self.page_shift),
                ),
            ));
        }
        let pool = &mut self.pools[device.0];
        let old = std::mem::replace(&mut pool.capacity, capacity);
        pool.reconfigure();
        while self.pools[device.0].used() > capacity {
            let evicted = self.evict_one(device, supply);
            if !evicted.inspect_err(|_| self.pools[device.0].capacity = old)? {
                break;
            }
        }
        if capacity < old {
            self.require_spare(&[]).inspect_err(|_| self.pools[device.0].capacity = old)?;
        }
        let mut ready_at = 0;
        let pool = &mut self.pools[device.0];
        while pool.frames() > capacity
            && let Some(id) = pool.spare.pop()
        {
            ready_at = self.outbox.push(Step::DestroyFrame(Frame { id, device, staged: false }));
        }
        Ok(ready_at)
    }

    pub(super) fn invalidate(&mut self, span: Span, device: Device) -> Result<u64> {
        self.pool(device)?;
        if self.check_span(span)? != RegionKind::File {
            return Err(Error::invalid("only bytes of a file can be read again"));
        }
        self.touched(span).into_iter().for_each(|page| self.conceal(page));
        self.mark_absent(span, device.into());
        // A packed copy may have been made of the bad bytes.
        self.touched(span).into_iter().for_each(|page| self.dissolve_copy(page, Location::Host));
        Ok(0)
    }
}
