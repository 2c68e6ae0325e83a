//! What advice, and a page's own history, say about where it should be.

use super::placement::Need;
use super::pool::State;
use super::{Engine, RegionKind, Supply};
use crate::backend::{Locations, Span};
use crate::policy::Page;
use crate::{Advice, Device, Error, ErrorKind, Location, Result, format_size};

/// A page settles in place after this many round trips in a row.
const SETTLING_BOUNCES: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Hints {
    pub read_mostly: bool,
    preferred: Option<Location>,
    accessed_by: Locations,
    pinned: Locations,
}

impl Hints {
    fn apply(&mut self, advice: Advice, set: bool) {
        let change = if set { Locations::with } else { Locations::without };
        match advice {
            Advice::ReadMostly => self.read_mostly = set,
            Advice::PreferredLocation(at) => self.preferred = set.then_some(at),
            Advice::AccessedBy(device) => {
                self.accessed_by = change(self.accessed_by, device.into())
            }
            Advice::Pin(device) => self.pinned = change(self.pinned, device.into()),
        }
    }
}

impl Engine {
    /// The advice on any byte of the page.
    pub(super) fn hints_of(&self, page: Page) -> Hints {
        self.hints_in(self.page_span(page))
    }

    fn hints_in(&self, span: Span) -> Hints {
        self.hints.stored(span).fold(Hints::default(), |all, (_, one)| Hints {
            read_mostly: all.read_mostly || one.read_mostly,
            preferred: all.preferred.or(one.preferred),
            accessed_by: one.accessed_by.iter().fold(all.accessed_by, Locations::with),
            pinned: one.pinned.iter().fold(all.pinned, Locations::with),
        })
    }

    /// The state that the page has whenever it is resident.
    pub(super) fn standing(&self, page: Page, device: Device) -> State {
        if self.is_in_heap(page) {
            return self.heap.standing(page);
        }
        let hints = self.hints_of(page);
        let always = matches!(self.region_of(page).kind, RegionKind::AlwaysMapped(_));
        if always || hints.pinned.contains(device.into()) {
            State::Fixed
        } else if hints.preferred == Some(device.into()) {
            State::Preferred
        } else {
            State::Paged
        }
    }

    /// Brings a resident page's state in line with its advice.
    pub(super) fn restate(&mut self, page: Page, device: Device) {
        let (old, new) = (self.slot(page, device).state, self.standing(page, device));
        if old.is_resident() && old != new {
            if new == State::Paged {
                self.introduce(page, device, false);
                self.pools[device.0].consult(|policy, _| policy.insert(page));
            }
            let pool = &mut self.pools[device.0];
            pool.edit(page, |slot| slot.state = new);
            if old == State::Paged {
                pool.consult(|policy, _| policy.remove(page));
            }
        }
    }

    /// Whether advice keeps this page from being fetched to the device.
    pub(super) fn is_advised_away(&self, span: Span, device: Device) -> bool {
        let hints = self.hints_in(span);
        self.settings.in_place
            && hints.preferred != Some(device.into())
            && !hints.pinned.contains(device.into())
            && (hints.preferred == Some(Location::Host)
                || hints.accessed_by.contains(device.into()))
    }

    /// Whether a page that is not resident should be used from the host even if frames are free.
    pub(super) fn belongs_in_place(&self, page: Page, device: Device) -> bool {
        let kind = self.region_of(page).kind;
        let settled = self.settings.in_place
            && kind == RegionKind::Paged
            && self.table[page].bounces >= SETTLING_BOUNCES
            && self.standing(page, device) == State::Paged;
        settled || kind.has_host_pages() && self.is_advised_away(self.page_span(page), device)
    }

    pub(super) fn note_device_use(&mut self, page: Page, by_index: bool) {
        self.note_request(page, by_index);
        let entry = &mut self.table[page];
        entry.visits = entry.visits.saturating_add(1);
        // Two visits can be one kernel's read fault and its write fault.
        if entry.visits > 2 {
            entry.bounces = 0;
        }
    }

    /// Counts a round trip if the host is about to write `part`, which a device has just written.
    pub(super) fn note_host_use(&mut self, page: Page, part: Span, writes: bool) {
        self.note_host_request(page);
        let returns = writes && self.devices().any(|device| self.is_dirty(part, device));
        let entry = &mut self.table[page];
        if returns && entry.visits <= 2 {
            entry.bounces = entry.bounces.saturating_add(1);
        }
        entry.visits = 0;
    }

    pub(super) fn advise(
        &mut self,
        span: Span,
        advice: Advice,
        set: bool,
        supply: &mut dyn Supply,
    ) -> Result<u64> {
        let kind = self.check_span(span)?;
        match advice {
            Advice::ReadMostly => {}
            Advice::PreferredLocation(at) => self.check_location(at)?,
            Advice::AccessedBy(device) | Advice::Pin(device) => {
                self.check_location(device.into())?
            }
        }
        if matches!(kind, RegionKind::AlwaysMapped(_)) {
            let message = "an always-mapped buffer takes no advice; move it with prefetch or evict";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if let (Advice::Pin(device), true) = (advice, set) {
            self.bring_for_pinning(span, device, supply)?;
        }
        self.hints.update(span, |hints| hints.apply(advice, set));
        for page in self.touched(span) {
            self.devices().for_each(|device| self.restate(page, device));
        }
        Ok(self.ready_at(span))
    }

    fn bring_for_pinning(
        &mut self,
        span: Span,
        device: Device,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        let pool = &self.pools[device.0];
        let numbers = self.numbers(span);
        let pages = numbers.end - numbers.start;
        let slots = || self.table.touched(self.numbers(span)).map(|page| pool.slot(page));
        if slots().any(|slot| slot.pins > 0 && !slot.state.is_resident()) {
            let message = "the range cannot be pinned while a lease uses it in place";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let needed = pages - slots().filter(|slot| slot.is_held()).count() as u64;
        let free = pool.capacity.saturating_sub(pool.held) as u64;
        if needed <= free && self.bring(span, device, Need::Command, supply)? {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::OutOfDeviceMemory,
            format!(
                "cannot pin {} more on {device}: {} of its budget is not pinned",
                format_size(needed << self.page_shift),
                format_size(free << self.page_shift),
            ),
        ))
    }
}
