//! Serving an access that had no lease or view, or whose lease lost its page.
//!
//! A fault never waits for anyone, because the kernel that it would wait for may be the one that
//! faulted. It may take a page from under a lease: that kernel then faults in its window and gets
//! the page back. Views cannot fault, so their bytes never move.

use super::content::Content;
use super::placement::Need;
use super::pool::State;
use super::{Engine, RegionKind, Supply};
use crate::backend::{Backing, Fault, Locations, Span, Step};
use crate::policy::Page;
use crate::{Device, Error, ErrorKind, Location, Result};

/// One instruction can need this many pages at once.
pub(super) const SPARED: usize = 4;

impl Engine {
    pub(super) fn fault(&mut self, fault: Fault, supply: &mut dyn Supply) -> Result<u64> {
        let byte = Span { start: fault.address, end: fault.address.saturating_add(1) };
        let kind = self.check_span(byte)?;
        self.check_location(fault.by)?;
        if kind == RegionKind::File && fault.write {
            return Err(Error::new(ErrorKind::ReadOnly, "a file-backed buffer was written"));
        }
        let allowed = match (kind, fault.by) {
            (_, Location::Host) if fault.window => false,
            (RegionKind::AlwaysMapped(owner), by) => fault.window && by == owner.into(),
            (RegionKind::Adopted, _) => fault.window,
            _ => true,
        };
        if !allowed {
            return Err(Error::new(ErrorKind::Unsupported, "this buffer has no unified address"));
        }

        let page = self.table.touch(fault.address >> self.page_shift);
        self.last_faults.retain(|spared| *spared != page);
        self.last_faults.truncate(SPARED - 1);
        self.last_faults.insert(0, page);
        let spared = self.last_faults.clone();
        spared
            .into_iter()
            .take(self.host_capacity().div_ceil(4))
            .for_each(|page| self.keep_host_page(page));
        let device = match fault.by {
            Location::Device(device) => device,
            // A file has no host page to show, so the host reads it from a frame.
            Location::Host if kind == RegionKind::File => Device(0),
            Location::Host => return self.host_fault(page, fault.write, supply),
        };
        self.pools[device.0].edit(page, |slot| slot.writes = fault.write);
        let requested = self.place_faulted(page, device, fault.window, supply)?;
        let at = self.mapped_at(page, device);
        if fault.window {
            self.regrant(page, device, at, fault.write);
        } else {
            self.expose(page, fault.by, at, self.backing(page, device), fault.write);
        }
        let ready_at = self.table[page].ready_at;
        if requested {
            self.look_ahead(device, 1, supply);
            self.read_ahead(device, 1, supply);
        }
        Ok(ready_at)
    }

    fn host_fault(&mut self, page: Page, write: bool, supply: &mut dyn Supply) -> Result<u64> {
        self.commit_to_read(page, supply)?;
        self.require_off_disk(page, self.page_span(page), supply)?;
        let streams = self.came_from_disk(page);
        self.use_host_page(page);
        self.stats.host_faults += 1;
        // The host's read fault comes before its write fault, and is the one that moves the page.
        self.note_host_use(page, self.page_span(page), true);
        self.expose(page, Location::Host, Location::Host, Backing::Host, write);
        if streams {
            self.read_on(self.page_span(page), supply);
        }
        Ok(self.table[page].ready_at)
    }

    /// Maps the page in the device's window. Returns whether this counts as a request: a fault
    /// that only widens rights, or renews a lease's mapping, does not.
    fn place_faulted(
        &mut self,
        page: Page,
        device: Device,
        window: bool,
        supply: &mut dyn Supply,
    ) -> Result<bool> {
        let slot = self.slot(page, device);
        let mapped = slot.state != State::Absent;
        // Everyone shares the unified address, so a page with a view on it stays on the host.
        let viewed = !window
            && self.region_of(page).kind.has_host_pages()
            && self.users.stored(self.page_span(page)).any(|(_, users)| users.views > 0);
        let renewal = mapped && (window || self.table[page].exposed.contains(device.into()));
        self.prepare(page, device, supply)?;
        if !renewal {
            self.stats.requests += 1;
            self.note_device_use(page, false);
            let (pool, number) = (&mut self.pools[device.0], self.table[page].number);
            pool.turn = pool.turn.wrapping_add(1);
            pool.call_prefetcher(|ahead| ahead.observe(number, !slot.is_on_device()));
        }

        if slot.state.is_resident() && !viewed {
            // With hit sampling, a fault on an exposed page is how the policy learns of a hit.
            if !window {
                self.hit(page, device);
            }
            return Ok(!renewal);
        }
        let stays = mapped && (window || slot.pins > 0);
        let in_place = viewed || stays || self.belongs_in_place(page, device);
        if !in_place && self.load(page, device, Need::Fault, supply)? {
            self.map(page, device);
        } else if !mapped || slot.state.is_resident() {
            self.leave_on_host(page, device, supply)?;
            self.map(page, device);
        }
        Ok(!renewal)
    }

    /// Gives a leased page back to its kernel. Which of its bytes the kernel uses is no longer
    /// known, so it gets all that no view has.
    fn regrant(&mut self, page: Page, device: Device, at: Location, write: bool) {
        self.conceal(page);
        let bytes = self.page_bytes(page);
        for (part, ()) in self.parts_without(bytes, |users| users.views > 0 && users.writing) {
            self.make_valid(page, part, at);
        }
        if write {
            for (part, ()) in self.parts_without(bytes, |users| users.views > 0) {
                self.mark_written(part, at);
            }
        }
        self.issue(page, Step::Regrant { device, span: self.page_span(page), writable: write });
    }

    /// Shows the whole page to `by` at the unified address, from memory at `at`.
    fn expose(&mut self, page: Page, by: Location, at: Location, backing: Backing, write: bool) {
        let (bytes, earlier) = (self.page_bytes(page), self.table[page].exposed);
        let only_here = (bytes, &Content::only_at(at));
        let exclusive = self.content.stored(bytes).next() == Some(only_here);
        if !exclusive && (write || !self.valid_throughout(bytes).contains(at)) {
            self.conceal(page);
        }
        self.make_valid(page, bytes, at);
        if write {
            self.mark_written(bytes, at);
        }
        if by == at {
            self.take_from_others(page, by, write);
        }

        let writable = (write || exclusive) && self.region_of(page).kind != RegionKind::File;
        let mut to = Locations::only(by).with(at);
        // Whoever could use the page before still can, if what they would see is the same memory,
        // or a read-only copy of their own.
        for other in earlier.iter() {
            let shares = match other {
                Location::Host => at == Location::Host,
                Location::Device(device) => {
                    at == Location::Host && self.slot(page, device).state == State::InPlace
                }
            };
            if shares || !writable && self.hints_of(page).read_mostly {
                to = to.with(other);
            }
        }
        self.table[page].exposed = to;
        self.issue(page, Step::Expose { span: self.page_span(page), backing, to, writable });
    }
}
