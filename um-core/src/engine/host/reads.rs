//! Reading pages from disk: those that an input needs, and those that are expected next.

use super::ranks::Rank;
use crate::backend::{DiskStep, Span};
use crate::engine::late::Awaited;
use crate::engine::place::Place;
use crate::engine::pool::catch_panic;
use crate::engine::{Engine, Input, Supply};
use crate::policy::Page;
use crate::prefetch::Lookahead;
use crate::{Device, Error, ErrorKind, Location, Result};

/// How many pages that need no read the walk ahead may pass, for each that it may read.
const HORIZON: usize = 4;

impl Engine {
    /// Starts reading a page, unless a read is under way or has just failed. It has a host page.
    pub(super) fn start_read(&mut self, page: Page) {
        if self.host.transfers.contains_key(&page) || self.host.disk.unreadable.contains(&page) {
            return;
        }
        let parts = self.parts_of(page, |content| {
            content.written && content.at.contains(Place::Disk) && !content.at.contains(Place::Host)
        });
        self.stats.bytes_from_disk += parts.iter().map(|part| part.len()).sum::<u64>();
        self.conceal(page);
        self.start(Awaited::Read(page), parts, DiskStep::Read);
    }

    pub(in crate::engine) fn end_read(&mut self, page: Page, succeeded: bool) {
        self.host.transfers.remove(&page);
        self.host.ranks.edit(page).ahead = succeeded;
        if !succeeded {
            self.host.disk.unreadable.insert(page);
            return;
        }
        self.content.update(self.page_span(page), |content| {
            if content.written && content.at.contains(Place::Disk) {
                content.at = content.at.with(Place::Host);
            }
        });
    }

    /// Fails unless the bytes of `span`, which lies in the page, can be had with no read.
    pub(in crate::engine) fn require_off_disk(
        &mut self,
        page: Page,
        span: Span,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        if !self.is_partly_on_disk(span) {
            return Ok(());
        }
        self.commit_to_read(page, supply)?;
        self.start_read(page);
        let Some(&ticket) = self.host.transfers.get(&page) else {
            return Err(Error::new(ErrorKind::Io, "a page could not be read from disk"));
        };
        self.late.require(ticket);
        self.late.blocked = true;
        Err(Error::new(ErrorKind::OutOfHostMemory, "a page is on its way from disk"))
    }

    /// The same for all that a lease, a view or a prefetch needs, so that the reads run together.
    /// On their way to a device they take at most half of the host, and leave the rest to victims.
    pub(in crate::engine) fn require_all_off_disk(
        &mut self,
        spans: impl Iterator<Item = Span>,
        to: Location,
        supply: &mut dyn Supply,
    ) -> Result<()> {
        if !self.uses_disk() {
            return Ok(());
        }
        let most = if to == Location::Host { usize::MAX } else { self.host_capacity().div_ceil(2) };
        let (mut needed, mut arrived) = (Vec::new(), Vec::new());
        let page_bytes = self.settings.page_bytes;
        for part in spans.flat_map(|span| span.split(page_bytes)) {
            let page = self.table.touch(part.start >> self.page_shift);
            let (part, passes_through) = match to {
                Location::Host => (part, true),
                Location::Device(device) => {
                    (self.page_span(page), !self.slot(page, device).state.is_resident())
                }
            };
            if passes_through && self.table[page].has_host_page || self.is_partly_on_disk(part) {
                self.keep_host_page(page);
                needed.push((page, part));
                if needed.len() == most {
                    break;
                }
            } else if !passes_through && self.table[page].has_host_page {
                arrived.push(page);
            }
        }
        // Otherwise the later reads could take the host pages of the earlier ones, for ever.
        if let Location::Device(device) = to
            && needed.iter().any(|(_, part)| self.is_partly_on_disk(*part))
        {
            for page in arrived {
                if !self.needs_relay(page, device) {
                    self.conceal(page);
                    self.fill(page, to);
                }
            }
        }
        let mut outcome = Ok(());
        for (index, &(page, part)) in needed.iter().enumerate() {
            match self.require_off_disk(page, part, supply) {
                Err(error) if error.kind() == ErrorKind::Io => return Err(error),
                // With no room for the later ones, the earlier ones go on alone.
                Err(_) if self.host.shortage > 0 && index > 0 && to != Location::Host => {
                    self.host.shortage = 0;
                    break;
                }
                result => outcome = outcome.and(result),
            }
        }
        outcome
    }

    /// A read under way whose page `input` uses.
    pub(in crate::engine) fn read_awaited_by(&self, input: &Input) -> Option<u64> {
        let (Input::Open { ranges, .. } | Input::OpenRows { ranges, .. }) = input else {
            return None;
        };
        let is_used =
            |page| ranges.iter().any(|(span, _)| !span.clip(self.page_span(page)).is_empty());
        let read =
            |(_, awaited): &(u64, _)| matches!(*awaited, Awaited::Read(page) if is_used(page));
        self.late.awaited().find(read).map(|(ticket, _)| ticket)
    }

    /// Starts reading the pages that are expected after a lease or a fault on the device.
    pub(in crate::engine) fn read_ahead(
        &mut self,
        device: Device,
        pages: usize,
        supply: &mut dyn Supply,
    ) {
        if !self.uses_disk() {
            return;
        }
        self.host.disk.lease_pages = pages;
        let Some(mut prefetcher) = self.pools[device.0].lend_prefetcher() else { return };
        let window = self.disk_window();
        let horizon = HORIZON * window;
        let mut walk = Walk { engine: self, device, window, horizon, numbers: Vec::new() };
        let sound = catch_panic(|| prefetcher.predict(&mut walk)).is_some();
        let numbers = walk.numbers;
        self.pools[device.0].return_prefetcher(prefetcher, sound);
        self.read_early(numbers.into_iter(), supply);
    }

    /// Starts reading the pages after a view whose last page came from disk.
    pub(in crate::engine) fn read_on(&mut self, viewed: Span, supply: &mut dyn Supply) {
        let next = self.numbers(viewed).end;
        self.read_early(next..next + self.disk_window() as u64, supply);
    }

    pub(in crate::engine) fn came_from_disk(&self, page: Page) -> bool {
        self.host.ranks.get(page).ahead
    }

    /// Starts reading these pages from the first on, as far as there is room.
    pub(in crate::engine) fn read_early(
        &mut self,
        numbers: impl Iterator<Item = u64>,
        supply: &mut dyn Supply,
    ) {
        if !self.uses_disk() {
            return;
        }
        for number in numbers {
            if !self.is_partly_on_disk(self.span_of_number(number)) {
                continue;
            }
            let page = self.table.touch(number);
            // Pages that were read ahead do not give way to each other.
            let room = self.table[page].has_host_page
                || self.free_host_pages() > 0
                || self.first_of(&Rank::CLEAN).is_some();
            let reads = self.host.transfers.len() - self.host.disk.writes;
            if reads >= 2 * self.disk_window() {
                // Wrong guesses would stay under way for good.
                let oldest = self.late.awaited().find(|(_, what)| matches!(what, Awaited::Read(_)));
                oldest.into_iter().for_each(|(ticket, _)| self.late.require(ticket));
                return;
            }
            if !room || self.commit(page, supply).is_err() {
                return;
            }
            self.start_read(page);
        }
    }
}

/// Collects the expected pages that are on disk, until a window of them is on its way.
struct Walk<'a> {
    engine: &'a Engine,
    device: Device,
    window: usize,
    horizon: usize,
    numbers: Vec<u64>,
}

impl Lookahead for Walk<'_> {
    fn is_resident(&self, number: u64) -> bool {
        let page = self.engine.table.find(number);
        page.is_some_and(|page| self.engine.slot(page, self.device).state.is_resident())
    }

    fn expect(&mut self, number: u64) -> bool {
        let engine = self.engine;
        if self.window == 0 || self.horizon == 0 || number >= (1 << 63) >> engine.page_shift {
            return false;
        }
        self.horizon -= 1;
        if engine.is_partly_on_disk(engine.span_of_number(number)) {
            self.numbers.push(number);
            self.window -= 1;
        } else if engine.table.find(number).is_some_and(|page| engine.came_from_disk(page)) {
            self.window -= 1;
        }
        true
    }
}
