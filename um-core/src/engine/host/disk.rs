//! Moving pages between the host and the disk: the spill file, and buffers' writable files.
//!
//! A page keeps its host page until its write is known to have succeeded, and nothing uses what was
//! read until that is known to be right. So no step depends on the disk, and a failure loses nothing.

use rustc_hash::FxHashSet;

use super::ranks::Rank;
use crate::backend::{DiskStep, Span, Step, Transfer};
use crate::engine::content::Content;
use crate::engine::late::Awaited;
use crate::engine::place::{Place, Places};
use crate::engine::pool::catch_panic;
use crate::engine::{Engine, Input, RegionKind, Supply};
use crate::policy::Page;
use crate::prefetch::Lookahead;
use crate::{Access, Device, Error, ErrorKind, Location, Result};

/// About this much is under way in each direction, which keeps a disk busy.
const WINDOW_BYTES: u64 = 64 << 20;
const WINDOW_PAGES: std::ops::RangeInclusive<usize> = 8..=64;
/// How many pages that need no read the walk ahead may pass, for each that it may read.
const HORIZON: usize = 4;

#[derive(Default)]
pub(super) struct Disk {
    pub spills: bool,
    files: usize,
    /// The pages that have a place in the spill file.
    spilled: FxHashSet<Page>,
    /// Those whose last write failed. They are not tried again until [`Input::RetryWrites`].
    unwritable: FxHashSet<Page>,
    /// Those whose last read failed, until an input has reported that.
    pub unreadable: FxHashSet<Page>,
    writes: usize,
    /// How many pages the last lease had.
    lease_pages: usize,
}

/// Joins neighbours.
fn joined(runs: impl Iterator<Item = Span>) -> Vec<Span> {
    let mut parts = Vec::<Span>::new();
    for run in runs {
        match parts.last_mut() {
            Some(last) if last.end == run.start => last.end = run.end,
            _ => parts.push(run),
        }
    }
    parts
}

impl Engine {
    pub(super) fn has_disk(&self) -> bool {
        self.host.disk.spills || self.host.disk.files > 0
    }

    /// Whether some page may have bytes on disk.
    pub(in crate::engine) fn uses_disk(&self) -> bool {
        self.host.disk.files > 0 || !self.host.disk.spilled.is_empty()
    }

    fn is_in_file(&self, page: Page) -> bool {
        matches!(self.region_of(page).kind, RegionKind::WritableFile { .. })
    }

    pub(super) fn can_write(&self, page: Page) -> bool {
        (self.host.disk.spills || self.is_in_file(page))
            && !self.host.disk.unwritable.contains(&page)
    }

    /// Whether there are pages whose last write failed.
    pub fn has_failed_writes(&self) -> bool {
        !self.host.disk.unwritable.is_empty()
    }

    /// How many pages are written behind, kept ready, and read ahead.
    pub(super) fn disk_window(&self) -> usize {
        let pages = (WINDOW_BYTES >> self.page_shift) as usize;
        let pages = pages.clamp(*WINDOW_PAGES.start(), *WINDOW_PAGES.end());
        pages.max(self.host.disk.lease_pages).min(self.host_capacity() / 6).max(1)
    }

    /// With no limit, as in a replay under other settings, the file's pages count as on the host.
    pub(in crate::engine) fn begin_file(&mut self, span: Span, blank: bool) {
        self.host.disk.files += 1;
        let home = if self.host.limit.is_some() { Place::Disk } else { Place::Host };
        self.content.set(span, Content { at: Places::only(home), written: !blank });
    }

    pub(in crate::engine) fn end_file(&mut self) {
        self.host.disk.files -= 1;
    }

    /// Whether some of the bytes must be read before they can be used.
    pub(super) fn is_partly_on_disk(&self, span: Span) -> bool {
        let overwritten =
            |run: Span| self.host.overwritten.iter().any(|(all, _)| all.clip(run) == run);
        let mut runs = self.content.stored(span);
        self.uses_disk()
            && runs.any(|(run, content)| content.is_only_on_disk() && !overwritten(run))
    }

    fn parts_of(&self, page: Page, wanted: impl Fn(Content) -> bool) -> Vec<Span> {
        let runs = self.content.cover(self.page_bytes(page)).into_iter();
        joined(runs.filter(|(_, content)| wanted(*content)).map(|(run, _)| run))
    }

    fn start(&mut self, awaited: Awaited, parts: Vec<Span>, step: fn(Transfer) -> DiskStep) {
        let (Awaited::Read(page) | Awaited::Write(page)) = awaited else { return };
        let ticket = self.late.expect(awaited);
        self.host.transfers.insert(page, ticket);
        self.issue(page, Step::Disk(step(Transfer { page: self.page_span(page), parts })));
    }

    /// Stops waiting for the read or write of a page whose data has ended.
    pub(super) fn abandon_transfer(&mut self, page: Page) {
        if let Some(ticket) = self.host.transfers.remove(&page) {
            self.host.disk.writes -=
                usize::from(self.late.take(ticket) == Some(Awaited::Write(page)));
        }
    }

    /// Frees the place in the spill file of a page that has no data.
    pub(in crate::engine) fn drop_from_disk(&mut self, page: Page) {
        if self.has_disk() {
            self.host.disk.unwritable.remove(&page);
            self.host.disk.unreadable.remove(&page);
            if self.host.disk.spilled.remove(&page) {
                self.issue(page, Step::Disk(DiskStep::Free(self.page_span(page))));
            }
        }
    }

    /// Starts reading a page, unless a read is under way or has just failed. It has a host page.
    fn start_read(&mut self, page: Page) {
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
        let mut needed = Vec::new();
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

    /// Starts writing what only memory has of a page that has a host page, and no transfer.
    fn start_write(&mut self, page: Page) {
        let span = self.page_span(page);
        let parts = if self.is_in_file(page) {
            let unsaved = |content: Content| {
                content.at.contains(Place::Host) && !content.at.contains(Place::Disk)
            };
            let unsaved = self.parts_of(page, unsaved).into_iter();
            let idle = unsaved.flat_map(|part| self.parts_without(part, |users| users.writing));
            idle.map(|(part, ())| part).collect()
        } else if self.content.stored(span).any(|(_, content)| content.is_only_on_disk()) {
            // A spilled page is replaced whole, so the rest of it is read first.
            self.start_read(page);
            if !self.host.transfers.contains_key(&page) {
                self.host.disk.unwritable.insert(page);
                self.rank_again(page);
            }
            return;
        } else {
            self.content.update(span, |content| content.at = content.at.without(Place::Disk));
            self.host.disk.spilled.insert(page);
            self.parts_of(page, |content| content.written && content.at.contains(Place::Host))
        };
        self.withdraw_host_page(page);
        // A later write to the bytes takes this back, and so does a failure.
        for &part in &parts {
            self.content.update(part, |content| content.at = content.at.with(Place::Disk));
            self.stats.bytes_to_disk += part.len();
        }
        self.host.disk.writes += 1;
        self.start(Awaited::Write(page), parts, DiskStep::Write);
    }

    pub(in crate::engine) fn end_write(&mut self, page: Page, succeeded: bool) {
        self.host.transfers.remove(&page);
        self.host.disk.writes -= 1;
        self.host.ranks.edit(page).ahead = false;
        if !succeeded {
            self.host.disk.unwritable.insert(page);
            self.content.update(self.page_span(page), |content| {
                if content.at.contains(Place::Host) {
                    content.at = content.at.without(Place::Disk);
                }
            });
        }
    }

    pub(in crate::engine) fn retry_writes(&mut self) -> Result<u64> {
        for page in std::mem::take(&mut self.host.disk.unwritable) {
            self.rank_again(page);
        }
        Ok(0)
    }

    pub(super) fn can_make_room_on_disk(&mut self) -> bool {
        !self.host.transfers.is_empty() || self.first_of(&Rank::DIRTY).is_some()
    }

    /// Keeps a window of host pages ready to be taken, and another on its way to the disk. After a
    /// `shortage` it starts on that many more, and makes at least one outcome due if there is any.
    pub(super) fn write_behind(&mut self, shortage: usize) {
        let (window, free) = (self.disk_window(), self.free_host_pages());
        if free >= 2 * window && shortage == 0 {
            return;
        }
        self.sort_host_pages();
        let ready = free + self.host.ranks.count(&Rank::CLEAN);
        let lacking = window.saturating_sub(ready).max(shortage);
        let wanted = (2 * window).saturating_sub(ready).max(shortage);
        while self.host.disk.writes < wanted
            && self.host.transfers.len() < 2 * wanted + 2 * window
            && let Some(page) = self.first_of(&Rank::DIRTY)
        {
            self.start_write(page);
        }
        let writes = self.late.awaited().filter(|(_, what)| matches!(what, Awaited::Write(_)));
        let mut due: Vec<u64> = writes.take(lacking).map(|(ticket, _)| ticket).collect();
        if shortage > 0 && due.is_empty() {
            due.extend(self.host.transfers.values());
        }
        due.into_iter().for_each(|ticket| self.late.require(ticket));
    }

    /// Writes what the file lacks of a range. It is blocked until all of that has been written.
    pub(in crate::engine) fn flush(&mut self, span: Span, supply: &mut dyn Supply) -> Result<u64> {
        if !matches!(self.check_span(span)?, RegionKind::WritableFile { .. }) {
            return Err(Error::invalid("the range is not in a writable file"));
        }
        self.check_conflict(span, Access::Read)?;
        if self.host.limit.is_none() {
            return Ok(0);
        }
        let runs = self.content.cover(span).into_iter();
        let unsaved = runs.filter(|(_, content)| !content.at.contains(Place::Disk));
        let (mut pages, mut room, mut failed) = (Vec::new(), Ok(()), false);
        let page_bytes = self.settings.page_bytes;
        for part in unsaved.flat_map(|(run, _)| run.split(page_bytes)) {
            let page = self.table.touch(part.start >> self.page_shift);
            failed |= !self.can_write(page);
            if !self.can_write(page) || self.host.transfers.contains_key(&page) {
                continue;
            }
            // The host does not grow by all that the devices hold.
            if pages.len() >= 4 * self.disk_window() && pages.last() != Some(&page) {
                break;
            }
            room = self.commit_to_read(page, supply);
            if room.is_err() {
                break;
            }
            self.conceal(page);
            self.make_valid(page, part, Location::Host);
            pages.extend((pages.last() != Some(&page)).then_some(page));
        }
        pages.into_iter().for_each(|page| self.start_write(page));
        let inside = |page: &Page| !self.page_span(*page).clip(span).is_empty();
        let transfers = self.host.transfers.iter().filter(|(page, _)| inside(page));
        let tickets: Vec<u64> = transfers.map(|(_, ticket)| *ticket).collect();
        if tickets.is_empty() {
            let unwritten = || Error::new(ErrorKind::Io, "a page could not be written to its file");
            return room.and_then(|()| if failed { Err(unwritten()) } else { Ok(0) });
        }
        tickets.into_iter().for_each(|ticket| self.late.require(ticket));
        self.late.blocked = true;
        Err(Error::new(ErrorKind::OutOfHostMemory, "pages are on their way to the file"))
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
