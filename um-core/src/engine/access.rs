//! Opening and closing leases and views, and the rule that a writer is alone on its bytes.

use super::{Engine, Ranges, RegionKind, Supply};
use crate::backend::Span;
use crate::{Access, Error, ErrorKind, Location, Result};

/// The open leases and views on a byte.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Users {
    pub leases: u32,
    pub views: u32,
    /// If so, there is only one user.
    pub writing: bool,
}

pub(super) struct Opened {
    at: Location,
    ranges: Ranges,
}

impl Engine {
    pub(super) fn open(
        &mut self,
        ticket: u64,
        at: Location,
        ranges: &Ranges,
        asked: Option<&[(u64, u64)]>,
        supply: &mut dyn Supply,
    ) -> Result<u64> {
        self.check_location(at)?;
        if self.opened.contains_key(&ticket) {
            return Err(Error::invalid(format!("lease {ticket} is already open")));
        }
        for &(span, access) in ranges {
            self.check_use(span, access)?;
            if let (RegionKind::AlwaysMapped(owner), Location::Device(device)) =
                (self.check_span(span)?, at)
                && owner != device
            {
                let message = format!("the buffer is always mapped on {owner}, not on {device}");
                return Err(Error::invalid(message));
            }
        }
        check_disjoint(ranges)?;

        self.host
            .overwritten
            .extend(ranges.iter().filter(|range| range.1 == Access::Overwrite).copied());
        let off_disk = self.require_all_off_disk(ranges.iter().map(|(span, _)| *span), at, supply);
        let request = off_disk.and_then(|()| match at {
            Location::Host => self.view(ranges, supply).map(|()| None),
            Location::Device(device) => {
                Ok(self.lease(ticket, device, ranges, asked, supply)?.map(|n| (device, n)))
            }
        });
        self.host.overwritten.clear();
        let request = request?;
        for &(span, access) in ranges {
            self.users.update(span, |users| {
                *users.count(at) += 1;
                users.writing = access.writes();
            });
        }
        self.opened.insert(ticket, Opened { at, ranges: ranges.clone() });
        let ready_at = ranges.iter().map(|(span, _)| self.ready_at(*span)).max().unwrap_or(0);
        if let Some((device, pages)) = request {
            self.look_ahead(device, pages, supply);
            self.read_ahead(device, pages, supply);
        }
        Ok(ready_at)
    }

    pub(super) fn close(&mut self, ticket: u64) -> Result<u64> {
        let Some(Opened { at, ranges }) = self.opened.remove(&ticket) else {
            return Err(Error::invalid(format!("lease {ticket} is not open")));
        };
        for &(span, _) in &ranges {
            self.users.update(span, |users| {
                *users.count(at) -= 1;
                users.writing = false;
            });
        }
        if let Location::Device(device) = at {
            self.unpin(device, &ranges);
            return Ok(0);
        }
        let mut ready_at = 0;
        for &(span, _) in &ranges {
            self.rank_all_again(span);
            if matches!(self.check_span(span), Ok(RegionKind::AlwaysMapped(_))) {
                self.touched(span).into_iter().for_each(|page| self.reclaim(page));
                ready_at = ready_at.max(self.ready_at(span));
            }
        }
        Ok(ready_at)
    }

    /// Checks that the bytes exist, and that nothing open excludes this use of them.
    pub(crate) fn check_use(&self, span: Span, access: Access) -> Result<()> {
        if self.check_span(span)? == RegionKind::File && access.writes() {
            return Err(Error::new(ErrorKind::ReadOnly, "a file-backed buffer cannot be written"));
        }
        self.check_conflict(span, access)
    }

    pub(super) fn check_conflict(&self, span: Span, access: Access) -> Result<()> {
        let mut open = self.users.stored(span);
        let Some((bytes, users)) = open.find(|(_, users)| users.writing || access.writes()) else {
            return Ok(());
        };
        let what = if users.views > 0 { "view" } else { "lease" };
        let how = if users.writing { "write" } else { "read" };
        Err(Error::new(
            ErrorKind::Conflict,
            format!(
                "{} bytes of the range are under an open {how} {what}; end it first",
                bytes.len()
            ),
        ))
    }

    /// Whether any lease, and whether any view, is open.
    pub fn open_sides(&self) -> (bool, bool) {
        let views = self.opened.values().filter(|opened| opened.at == Location::Host).count();
        (self.opened.len() > views, views > 0)
    }

    fn view(&mut self, ranges: &Ranges, supply: &mut dyn Supply) -> Result<()> {
        let page_bytes = self.settings.page_bytes;
        for &(span, _) in ranges {
            self.touched(span).into_iter().for_each(|page| self.keep_host_page(page));
        }
        let mut streams = None;
        for &(span, access) in ranges {
            for number in self.numbers(span) {
                let page = self.table.touch(number);
                if access == Access::Read || self.holds_data(self.page_span(page)) {
                    self.commit_to_read(page, supply)?;
                } else {
                    self.commit(page, supply)?;
                }
                streams = self.came_from_disk(page).then_some(span).or(streams);
            }
        }
        // Making that room may have taken the frame of one of these pages.
        self.require_all_off_disk(ranges.iter().map(|(span, _)| *span), Location::Host, supply)?;
        self.check_room_to_write(Location::Host, ranges)?;
        for &(span, access) in ranges {
            for part in span.split(page_bytes) {
                let page = self.table.touch(part.start >> self.page_shift);
                self.conceal(page);
                self.use_host_page(page);
                self.note_host_use(page, part, access == Access::Write);
                if access == Access::Overwrite {
                    self.erase(part);
                }
                if self.region_of(page).kind == RegionKind::SmallBuffers {
                    self.zero_around(page, part);
                }
                self.make_valid(page, part, Location::Host);
                // Reading coherent memory takes it from the devices, so a lease must fetch it again.
                if self.settings.coherent
                    && self.region_of(page).kind.has_host_pages()
                    && !self.hints_of(page).read_mostly
                {
                    self.devices().for_each(|device| self.mark_absent(part, device.into()));
                }
            }
            if access.writes() {
                self.mark_written(span, Location::Host);
                for page in self.touched(span) {
                    if self.page_bytes(page).clip(span) == self.page_bytes(page) {
                        self.take_from_others(page, Location::Host, true);
                    }
                }
            }
        }
        streams.into_iter().for_each(|span| self.read_on(span, supply));
        Ok(())
    }
}

impl Users {
    fn count(&mut self, at: Location) -> &mut u32 {
        if at == Location::Host { &mut self.views } else { &mut self.leases }
    }
}

/// Checks that no range of one call overlaps another that it writes.
fn check_disjoint(ranges: &Ranges) -> Result<()> {
    if ranges.len() < 2 {
        return Ok(());
    }
    let mut sorted: Ranges = ranges.iter().copied().filter(|(span, _)| !span.is_empty()).collect();
    sorted.sort_unstable_by_key(|(span, _)| *span);
    let (mut used_to, mut written_to) = (0, 0);
    for (span, access) in sorted {
        if span.start < if access.writes() { used_to } else { written_to } {
            let message = "two ranges of one lease overlap, and one of them is written";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        used_to = used_to.max(span.end);
        if access.writes() {
            written_to = span.end;
        }
    }
    Ok(())
}
