//! The host as a pool with a limit, and the disk below it.
//!
//! Host pages, staged frames and what the manager has borrowed all count. At the limit a host page
//! is taken from a page that can do without it. With a disk, pages are written to it early enough
//! that there always is one. An input that must wait for the disk fails as *blocked*, and is given
//! again after the outcomes that are due. Until `Input::LimitHost` there is no limit.

mod disk;
mod ranks;
mod reads;
mod spare;
mod writes;

use rustc_hash::FxHashMap;

use self::disk::Disk;
use self::ranks::{Rank, Ranks};
use super::place::{Place, Places};
use super::pool::State;
use super::{Engine, Input, Ranges, Supply};
use crate::backend::{Span, Step};
use crate::policy::Page;
use crate::{Device, Error, ErrorKind, Location, Result, format_size};

#[derive(Default)]
pub(super) struct HostPool {
    limit: Option<u64>,
    borrowed: u64,
    /// Host pages and staged frames.
    pub pages: usize,
    /// Those that always-mapped buffers use in place, and so never give up.
    pub always_in_place: usize,
    ranks: Ranks,
    /// How many pages the present input has found no room for, at least.
    shortage: usize,
    /// Whether the present input has given frames to its pages. Others can take their host pages.
    pub got_further: bool,
    /// The last lease that had to wait for the host.
    pub waiting_lease: Option<u64>,
    /// The ranges that the lease being opened overwrites, whose old bytes need not be read.
    pub overwritten: Ranges,
    disk: Disk,
    /// The ticket of each page's read or write that is under way.
    transfers: FxHashMap<Page, u64>,
}

/// The error for data that the host limit has no room for.
pub(crate) fn over_limit(limit: u64) -> Error {
    Error::new(
        ErrorKind::OutOfHostMemory,
        format!(
            "the data needs more than the host memory limit of {}; use smaller ranges, free some \
             buffers, back them with a file, set a spill folder, or raise the limit",
            format_size(limit)
        ),
    )
}

impl Engine {
    pub(super) fn limit_host(&mut self, bytes: u64, spill: bool) -> Result<u64> {
        if self.host.limit.is_some() || !self.regions.is_empty() {
            return Err(Error::invalid(
                "the host limit is set once, before any region is reserved",
            ));
        }
        (self.host.limit, self.host.disk.spills) = (Some(bytes), spill);
        Ok(0)
    }

    /// How many pages the host may hold.
    pub(super) fn host_capacity(&self) -> usize {
        let bytes = self.host.limit.map_or(u64::MAX, |limit| limit - self.host.borrowed);
        // A program's heap leaves one to the back end.
        ((bytes >> self.page_shift) as usize).saturating_sub(self.heap.exists().into())
    }

    pub(super) fn free_host_pages(&self) -> usize {
        self.host_capacity().saturating_sub(self.host.pages)
    }

    /// A program's heap chooses among its own pages.
    fn is_ranked(&self, page: Page) -> bool {
        self.host.limit.is_some() && !self.is_in_heap(page)
    }

    /// Gives the page a host page, which it then keeps until the input ends.
    pub(super) fn commit(&mut self, page: Page, supply: &mut dyn Supply) -> Result<()> {
        if !self.table[page].has_host_page && self.region_of(page).kind.has_host_pages() {
            self.make_way((!self.has_packed_copy(page)).into(), supply)?;
            if self.is_in_heap(page) {
                self.make_host_room()?;
            }
            self.unstage_for(1);
            self.clear_host(1)?;
            supply.host_page(self.page_span(page))?;
            self.table[page].has_host_page = true;
            self.host.pages += 1;
            self.count_host_page(page);
            self.count_unhoused(page);
        }
        self.keep_host_page(page);
        Ok(())
    }

    /// Keeps its host page, if it has one, until the input ends.
    pub(super) fn keep_host_page(&mut self, page: Page) {
        if self.table[page].has_host_page && self.is_ranked(page) {
            self.host.ranks.touch(page);
        }
    }

    /// The same, for a request that uses the bytes there.
    pub(super) fn use_host_page(&mut self, page: Page) {
        if self.table[page].has_host_page && self.is_ranked(page) {
            let has_room = self.free_host_pages() > 2 * self.disk_window();
            self.host.ranks.ask(page, has_room);
        }
    }

    pub(super) fn release_host_page(&mut self, page: Page) {
        if std::mem::take(&mut self.table[page].has_host_page) {
            self.host.pages -= 1;
            self.count_host_page(page);
            self.count_unhoused(page);
            self.abandon_transfer(page);
            if self.is_ranked(page) {
                self.host.ranks.edit(page).ahead = false;
            }
            self.issue(page, Step::ReleaseHost(self.page_span(page)));
        }
    }

    /// Whether the outcome of a read or a write of the page is still to come.
    pub(super) fn is_in_transfer(&self, page: Page) -> bool {
        self.host.transfers.contains_key(&page)
    }

    /// Notes that something about the page has changed.
    pub(super) fn rank_again(&mut self, page: Page) {
        if self.table[page].has_host_page && self.is_ranked(page) {
            self.host.ranks.unsort(page);
        }
    }

    /// The same for the pages of a range.
    pub(super) fn rank_all_again(&mut self, span: Span) {
        if self.host.ranks.has_sorted() && !self.heap.holds(span.start) {
            for page in self.table.touched(self.numbers(span)) {
                if self.table[page].has_host_page {
                    self.host.ranks.unsort(page);
                }
            }
        }
    }

    /// Forgets a page that has no host page and no data.
    pub(super) fn forget_on_host(&mut self, page: Page) {
        self.drop_from_disk(page);
        if self.is_ranked(page) {
            self.host.ranks.forget(page);
        }
    }

    /// `None` if the page has no host page, or something is using it.
    fn rank(&self, page: Page) -> Option<Rank> {
        if !self.table[page].has_host_page {
            return None;
        }
        let span = self.page_span(page);
        let always = self.is_always_mapped(page);
        let awaits_copy = |device: Device| {
            let mut runs = self.content.stored(span).filter(|(_, content)| content.written);
            runs.any(|(_, content)| {
                content.at.contains(Place::Host) && !content.at.contains(device)
            })
        };
        let in_use = |device: Device| match self.slot(page, device) {
            slot if slot.state == State::InPlace => always || slot.pins > 0,
            slot => slot.state.is_resident() && slot.pins > 0 && awaits_copy(device),
        };
        if self.is_in_transfer(page)
            || self.users.stored(span).any(|(_, users)| users.views > 0)
            || self.devices().any(in_use)
        {
            return None;
        }
        let (mut stale, mut dirty, mut on_devices) = (true, false, true);
        for (_, content) in self.content.stored(span) {
            if content.written && content.at.contains(Place::Host) {
                let others = content.at.without(Place::Host);
                stale = false;
                dirty |= others == Places::NONE;
                on_devices &= others.source().is_some();
            }
        }
        let standing = self.host.ranks.get(page);
        Some(match (dirty, standing.cold) {
            _ if stale => Rank::Stale,
            (true, _) if always || !self.can_write(page) => Rank::Kept,
            (true, true) => Rank::DirtyCold,
            (true, false) => Rank::DirtyWarm,
            _ if standing.ahead => Rank::Ahead,
            (_, cold) if cold || on_devices => Rank::CleanCold,
            _ => Rank::CleanWarm,
        })
    }

    fn sort_host_pages(&mut self) {
        while let Some(page) = self.host.ranks.next_unsorted() {
            self.rank(page).into_iter().for_each(|rank| self.host.ranks.insert(page, rank));
        }
    }

    /// The first idle page of these ranks. Its rank is checked, so a missed change loses no data.
    fn first_of(&mut self, ranks: &[Rank]) -> Option<Page> {
        loop {
            self.sort_host_pages();
            let (rank, page) = self.host.ranks.idle(ranks).next()?;
            if self.rank(page) == Some(rank) {
                return Some(page);
            }
            self.host.ranks.unsort(page);
        }
    }

    /// Takes host pages from those that can do without, until there is room for `pages` more.
    pub(super) fn clear_host(&mut self, pages: usize) -> Result<()> {
        while self.host.pages.saturating_add(pages) > self.host_capacity() {
            match self.first_of(&Rank::DROPPABLE).or_else(|| self.fill_one_frame()) {
                Some(page) => self.drop_host_page(page),
                None => return Err(self.short_of(pages - self.free_host_pages().min(pages))),
            }
        }
        Ok(())
    }

    /// Frees idle staged frames, which cost more than they save, until there is room for `pages`.
    fn unstage_for(&mut self, pages: usize) {
        for device in self.devices() {
            while self.free_host_pages() < pages
                && let Some(page) = self.idle_staged(device)
            {
                self.conceal(page);
                self.write_back(page, device);
                self.unmap(page, device);
            }
        }
    }

    /// A staged page that neither a lease nor the present input is using.
    fn idle_staged(&self, device: Device) -> Option<Page> {
        let mut idle = self.pools[device.0].staged.iter().copied();
        idle.find(|page| self.last_faults.first() != Some(page))
    }

    fn short_of(&mut self, pages: usize) -> Error {
        self.host.shortage = self.host.shortage.max(pages).max(1);
        over_limit(self.host.limit.unwrap_or(u64::MAX))
    }

    /// Ends the idle mappings of a page's host page.
    fn withdraw_host_page(&mut self, page: Page) {
        self.conceal(page);
        for device in self.devices() {
            let slot = self.slot(page, device);
            if slot.state == State::InPlace && slot.pins == 0 {
                self.unmap(page, device);
            }
        }
    }

    fn drop_host_page(&mut self, page: Page) {
        self.withdraw_host_page(page);
        self.mark_absent(self.page_span(page), Location::Host);
        self.release_host_page(page);
        self.report_dirty(self.page_span(page), true);
    }

    pub(super) fn borrow_host(&mut self, bytes: u64, supply: &mut dyn Supply) -> Result<u64> {
        let Some(limit) = self.host.limit else { return Ok(0) };
        let left = (limit - self.host.borrowed).checked_sub(bytes);
        let left = left.ok_or_else(|| over_limit(limit))?;
        let pages = ((limit - self.host.borrowed) >> self.page_shift) - (left >> self.page_shift);
        let pages = pages as usize;
        self.make_way(pages, supply)?;
        if pages > self.free_host_pages() {
            self.unstage_for(pages);
            // A loan that is refused takes no host page first.
            self.sort_host_pages();
            let room = self.free_host_pages() + self.host.ranks.count(&Rank::DROPPABLE);
            if pages > room + self.host.ranks.count(&Rank::DIRTY) + self.host.transfers.len() {
                return Err(over_limit(limit));
            }
            self.clear_host(pages)?;
        }
        self.host.borrowed += bytes;
        if pages > 0 {
            self.require_spare(&[]).inspect_err(|_| self.host.borrowed -= bytes)?;
        }
        Ok(0)
    }

    pub(super) fn repay_host(&mut self, bytes: u64) -> Result<u64> {
        self.host.borrowed = self.host.borrowed.saturating_sub(bytes);
        Ok(0)
    }

    /// The staged pages that no lease is using.
    pub fn idle_staged_pages(&self) -> Vec<Span> {
        self.pools.iter().flat_map(|pool| &pool.staged).map(|page| self.page_bytes(*page)).collect()
    }

    pub(super) fn begin_input(&mut self) {
        self.host.ranks.begin_input();
        (self.host.shortage, self.host.got_further) = (0, false);
        self.late.blocked = false;
    }

    /// Whether the present input is failing for a lack of room, or of bytes that are on disk.
    pub(super) fn is_waiting_for_host(&self) -> bool {
        self.host.shortage > 0 || self.late.blocked
    }

    /// Decides whether an input that failed is worth another try, and keeps room ready for the next.
    pub(super) fn end_input(&mut self, input: &Input, result: &Result<u64>) {
        let waits_for_disk = std::mem::take(&mut self.late.blocked);
        if self.host.limit.is_none() {
            return;
        }
        let shortage = if result.is_err() { self.host.shortage } else { 0 };
        if self.has_disk() && !matches!(input, Input::Outcome { .. }) {
            self.write_behind(shortage);
        }
        let Err(error) = result else { return };
        if error.kind() == ErrorKind::Io {
            self.host.disk.unreadable.clear();
        }
        let got_further = shortage > 0 && self.host.got_further;
        self.late.blocked = error.kind() == ErrorKind::OutOfHostMemory
            && (got_further || (waits_for_disk || shortage > 0) && self.late.any_due());
    }
}
