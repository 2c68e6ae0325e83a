//! Writing pages to disk: early enough that the host has room, and for a flush.

use super::ranks::Rank;
use crate::backend::{DiskStep, Span};
use crate::engine::content::Content;
use crate::engine::late::Awaited;
use crate::engine::place::Place;
use crate::engine::{Engine, RegionKind, Supply};
use crate::policy::Page;
use crate::{Access, Error, ErrorKind, Location, Result};

impl Engine {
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
            // It may have been the read of its rest that failed.
            self.host.disk.unreadable.remove(&page);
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
