//! Giving a page memory in a device's window, and taking it away.
//!
//! Placing a page issues no `Map`: callers first place all of their pages, which can fail, and then
//! map and fill them together, so that the steps of adjacent pages merge.

use super::content::Content;
use super::place::{Place, Places};
use super::pool::{Slot, State};
use super::{Engine, RegionKind, Supply};
use crate::backend::{Backing, Frame, Step};
use crate::policy::Page;
use crate::{Device, Error, ErrorKind, EventKind, Location, Result, format_size};

/// Why a page wants a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// A lease requested it.
    Lease,
    /// A fault requested it.
    Fault,
    /// The program asked for it ahead of use.
    Command,
    /// The prefetcher expects it.
    Guess,
}

impl Engine {
    pub(super) fn slot(&self, page: Page, device: Device) -> Slot {
        self.pools[device.0].slot(page)
    }

    /// The location of the memory that is mapped for the page in the device's window.
    pub(super) fn mapped_at(&self, page: Page, device: Device) -> Location {
        if self.slot(page, device).state == State::InPlace { Location::Host } else { device.into() }
    }

    pub(super) fn backing(&self, page: Page, device: Device) -> Backing {
        let Slot { state, frame: id, .. } = self.slot(page, device);
        match state {
            State::Absent | State::InPlace => Backing::Host,
            _ => Backing::Frame(Frame { id, device, staged: state == State::Staged }),
        }
    }

    pub(super) fn map(&mut self, page: Page, device: Device) {
        let (span, backing) = (self.page_span(page), vec![self.backing(page, device)]);
        self.issue(page, Step::Map { device, span, backing });
    }

    /// Makes every raw access to the page fault again. It precedes any change to the page.
    pub(super) fn conceal(&mut self, page: Page) {
        if std::mem::take(&mut self.table[page].exposed) != Default::default() {
            self.issue(page, Step::Conceal { span: self.page_span(page) });
        }
    }

    /// Gets what is needed to make the page valid where the device has it mapped.
    pub(super) fn prepare(
        &mut self,
        page: Page,
        device: Device,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        self.require_off_disk(page, self.page_span(page), supply)?;
        if self.needs_relay(page, device) { self.commit(page, supply) } else { Ok(()) }
    }

    /// Tells the policy that a resident page was requested.
    pub(super) fn hit(&mut self, page: Page, device: Device) {
        let pool = &mut self.pools[device.0];
        let slot = pool.slot(page);
        if slot.prefetched {
            self.stats.prefetches_used += 1;
            pool.edit(page, |slot| slot.prefetched = false);
        }
        if slot.state == State::Paged {
            self.introduce(page, device, true);
            self.pools[device.0].consult(|policy, _| policy.hit(page));
        }
    }

    /// Gives a frame to a page that has none. Returns false, with the page as it was, if every
    /// frame is needed more where it is.
    pub(super) fn load(
        &mut self,
        page: Page,
        device: Device,
        need: Need,
        supply: &mut dyn Supply,
    ) -> Result<bool> {
        let state = self.standing(page, device);
        let demand = matches!(need, Need::Lease | Need::Fault);
        if state == State::Paged {
            self.introduce(page, device, demand);
            if demand && !self.slot(page, device).parked {
                self.pools[device.0].consult(|policy, _| policy.miss(page));
            }
        }
        self.keep_host_page(page);
        self.prepare(page, device, supply)?;
        let Some(frame) = self.find_frame(page, device, need, supply)? else { return Ok(false) };
        self.use_host_page(page);
        self.conceal(page);
        if self.slot(page, device).state == State::Staged {
            self.write_back(page, device);
        }
        self.unmap(page, device);
        if self.slot(page, device).parked {
            self.thaw(page, frame, state, demand);
            return Ok(true);
        }

        let pool = &mut self.pools[device.0];
        pool.loads = pool.loads.wrapping_add(1);
        let loaded_at = pool.loads;
        pool.note_load(page);
        // The slot comes first, so that the successor of a policy that panics learns of the page.
        pool.edit(page, |slot| {
            *slot = Slot { state, frame, loaded_at, prefetched: !demand, ..*slot };
        });
        if state == State::Paged {
            pool.consult(
                |policy, _| if demand { policy.insert(page) } else { policy.prefetched(page) },
            );
        }
        self.note_heap_move(page);
        self.note_frame(page, false);
        let kind = if demand { EventKind::Fault } else { EventKind::Prefetch };
        self.note(kind, device, self.page_span(page));
        Ok(true)
    }

    /// Makes a spare frame if there is none that suits `page`, and the budget allows one more.
    pub(super) fn add_frame(
        &mut self,
        page: Option<Page>,
        device: Device,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let pool = &self.pools[device.0];
        let displaced = page.is_some_and(|page| pool.spare.is_displaced(self.table[page].number));
        if (pool.spare.is_empty() || displaced) && pool.frames() < pool.capacity {
            match self.new_frame(device, false, supply) {
                Ok(id) => {
                    self.pools[device.0].spare.push(id);
                    let frames: usize = self.pools.iter().map(|pool| pool.frames()).sum();
                    let peak = &mut self.stats.peak_resident_bytes;
                    *peak = (*peak).max((frames as u64) << self.page_shift);
                }
                Err(error) if error.kind() == ErrorKind::OutOfDeviceMemory => {
                    let pool = &mut self.pools[device.0];
                    // With no frame at all the budget stays above zero, so that a later need retries.
                    pool.capacity = pool.frames().max(1);
                    pool.reconfigure();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn find_frame(
        &mut self,
        page: Page,
        device: Device,
        need: Need,
        supply: &mut dyn Supply,
    ) -> Result<Option<u32>> {
        self.add_frame(Some(page), device, supply)?;
        if self.pools[device.0].spare.is_empty()
            && let Some(victim) = self.heap_victim(device, Some(page), need, supply)
        {
            self.evict(victim, device, supply)?;
        }
        let urgent = need != Need::Guess;
        self.squeeze(page, supply);
        while self.pools[device.0].spare.is_empty() {
            let spared = if need == Need::Lease { &[][..] } else { &self.last_faults };
            let (thaws, pool) = (self.thaws(page), &mut self.pools[device.0]);
            let mut victim = pool.victim(urgent, spared);
            // Faults remap the unified address in any case.
            if self.last_faults.is_empty() && !thaws {
                victim = victim.and_then(|victim| pool.instead_of(victim, page, urgent));
            }
            let streamed = victim.is_some_and(|victim| pool.is_recent(victim));
            let last_resort =
                victim.is_none_or(|victim| pool.slot(victim).state == State::Preferred);
            if urgent && last_resort && self.force_shelf_free(supply)? {
                break;
            }
            let Some(victim) = victim else { break };
            self.evict(victim, device, supply)?;
            self.pools[device.0].edit(victim, |slot| slot.streamed = streamed);
            self.settle_shelves();
            self.squeeze(page, supply);
        }
        Ok(self.pools[device.0].spare.take(self.table[page].number))
    }

    /// Takes one step towards a spare frame, for no page in particular. Returns whether there was one.
    pub(super) fn evict_one(&mut self, device: Device, supply: &mut dyn Supply) -> Result<bool> {
        let victim = self.heap_victim(device, None, Need::Command, supply);
        match victim.or_else(|| self.pools[device.0].victim(true, &[])) {
            Some(victim) => self.evict(victim, device, supply)?,
            None => return self.force_shelf_free(supply),
        }
        self.free_spare_shelf();
        Ok(true)
    }

    fn new_frame(&mut self, device: Device, staged: bool, supply: &mut dyn Supply) -> Result<u32> {
        let id = self.next_frame;
        if staged {
            self.make_way(1, supply)?;
            self.clear_host(1)?;
        }
        supply.frame(Frame { id, device, staged })?;
        self.host.pages += usize::from(staged);
        self.next_frame = id.wrapping_add(1);
        Ok(id)
    }

    /// Lets the device use a page from host memory. The page must be absent or resident.
    pub(super) fn leave_on_host(
        &mut self,
        page: Page,
        device: Device,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        if !self.settings.in_place {
            return Err(self.too_large_for_device(device));
        }
        self.check_room_in_place(page)?;
        self.commit(page, supply)?;
        self.require_off_disk(page, self.page_span(page), supply)?;
        let (state, frame) = if self.region_of(page).kind.has_host_pages() {
            (State::InPlace, 0)
        } else {
            (State::Staged, self.find_staged_frame(device, supply)?)
        };
        let was_on_device = self.slot(page, device).is_on_device();
        self.dissolve_copy(page, Location::Host);
        // Bytes that are also on disk are not written back, but the device will need them here.
        let in_frame = |content: &Content| {
            content.written && { content.at } == Places::only(device).with(Place::Disk)
        };
        if self.content.stored(self.page_span(page)).any(|(_, content)| in_frame(content)) {
            self.conceal(page);
            self.copy_to_host(page, self.page_span(page), in_frame);
        }
        // The host page exists now, so this cannot fail.
        self.evict_plain(page, device, was_on_device, supply)?;
        self.pools[device.0].edit(page, |slot| *slot = Slot { state, frame, ..*slot });
        self.host.always_in_place += usize::from(self.is_always_mapped(page));
        self.note(EventKind::InPlace, device, self.page_span(page));
        Ok(())
    }

    pub(super) fn too_large_for_device(&self, device: Device) -> Error {
        let budget = format_size((self.pools[device.0].capacity as u64) << self.page_shift);
        Error::new(
            ErrorKind::OutOfDeviceMemory,
            format!(
                "what must be mapped on {device} exceeds its budget of {budget}, and this platform \
                 cannot map host memory in place; lease smaller chunks or raise the budget"
            ),
        )
    }

    fn find_staged_frame(&mut self, device: Device, supply: &mut dyn Supply) -> Result<u32> {
        let refusal = match self.new_frame(device, true, supply) {
            Err(error) if error.kind() == ErrorKind::OutOfHostMemory => error,
            other => return other,
        };
        let mut idle = self.pools[device.0].staged.iter().copied();
        let page = idle.find(|page| !self.last_faults.contains(page)).ok_or(refusal)?;
        self.conceal(page);
        self.write_back(page, device);
        let frame = self.slot(page, device).frame;
        self.detach(page, device);
        Ok(frame)
    }

    /// Takes a page off a device, pinned or not, and keeps its data.
    pub(super) fn evict(
        &mut self,
        page: Page,
        device: Device,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let was_on_device = self.slot(page, device).is_on_device();
        self.send_off(page, supply)?;
        self.evict_plain(page, device, was_on_device, supply)
    }

    /// The same for a page that has no packed copy on the device.
    fn evict_plain(
        &mut self,
        page: Page,
        device: Device,
        was_on_device: bool,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let span = self.page_span(page);
        if self.is_dirty(span, device) {
            self.commit(page, supply)?;
        }
        self.conceal(page);
        self.write_back(page, device);
        if was_on_device {
            self.note(EventKind::Evict, device, span);
        }
        self.unmap(page, device);
        Ok(())
    }

    /// Takes a page out of a device's window. The device must hold no data that others lack.
    pub(super) fn unmap(&mut self, page: Page, device: Device) {
        let thawed = self.is_thawed(page);
        match self.detach(page, device) {
            Some(frame) if frame.staged => {
                self.host.pages -= 1;
                self.issue(page, Step::DestroyFrame(frame));
            }
            Some(frame) => {
                self.pools[device.0].spare.push(frame.id);
                if thawed {
                    self.keep_turning_frame();
                }
            }
            None => {}
        }
    }

    fn detach(&mut self, page: Page, device: Device) -> Option<Frame> {
        let slot = self.slot(page, device);
        if slot.state == State::Absent {
            return None;
        }
        self.conceal(page);
        let (span, backing) = (self.page_span(page), self.backing(page, device));
        self.issue(page, Step::Unmap { device, span, backing: vec![backing] });
        self.mark_absent(span, device.into());
        self.host.always_in_place -=
            usize::from(slot.state == State::InPlace && self.is_always_mapped(page));
        let parked = self.note_frame_lost(page, slot.frame);
        self.stats.prefetches_wasted += u64::from(slot.prefetched);
        let pool = &mut self.pools[device.0];
        let heat = if slot.state.is_resident() { Default::default() } else { slot.heat };
        pool.edit(page, |slot| {
            *slot = Slot { state: State::Absent, prefetched: false, heat, parked, ..*slot }
        });
        match (slot.state == State::Paged, parked) {
            (true, false) => _ = pool.consult(|policy, _| policy.remove(page)),
            (false, true) => _ = pool.consult(|policy, _| policy.insert(page)),
            _ => {}
        }
        self.note_heap_move(page);
        match backing {
            Backing::Frame(frame) => Some(frame),
            Backing::Host => None,
        }
    }

    /// After `user` has taken a whole page, frees the frames that others have no claim to. Readers
    /// of a read-mostly page keep theirs.
    pub(super) fn take_from_others(&mut self, page: Page, user: Location, wrote: bool) {
        let span = self.page_span(page);
        for device in self.devices().filter(|device| user != (*device).into()) {
            let slot = self.slot(page, device);
            let gives_way = match slot.state {
                State::Paged => wrote || !self.hints_of(page).read_mostly,
                State::Preferred => wrote,
                _ => false,
            };
            if gives_way && slot.pins == 0 && !self.is_dirty(span, device) {
                self.note(EventKind::Evict, device, span);
                self.unmap(page, device);
            }
        }
    }

    /// Gives an always-mapped page's bytes back to its device, which may write them at any time.
    pub(super) fn reclaim(&mut self, page: Page) {
        if let RegionKind::AlwaysMapped(device) = self.region_of(page).kind
            && self.slot(page, device).state != State::Absent
        {
            let at = self.mapped_at(page, device);
            for (part, ()) in self.parts_without(self.page_bytes(page), |users| users.views > 0) {
                self.make_valid(page, part, at);
                self.mark_written(part, at);
            }
        }
    }
}
