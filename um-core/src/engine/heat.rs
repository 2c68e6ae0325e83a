//! How much of each page has lately been asked for, and which pages that earns a frame.
//!
//! Using a little of a page in place is cheaper than moving all of it. So when frames are scarce, a
//! page moves only once leases have asked for half its size. A lease by index moves it only if it
//! is also much hotter than the page that would leave, so that rows picked at random move nothing.

use super::placement::Need;
use super::pool::{Pool, State};
use super::{Engine, Ranges, RegionKind, Supply};
use crate::backend::Span;
use crate::policy::Page;
use crate::{Device, Error, Result};

/// A range of at most one part in this many of a page is sparse.
const SPARSE_PARTS: u64 = 16;
/// A range counts as at least this much of a page, since its kernel waits for the link.
const LEAST_RANGE: f32 = 1.0 / 256.0;
/// The heat that earns a frame.
const HOT: f32 = 0.5;
/// A page takes the frame of another only if it is this many times as hot.
const MARGIN: f32 = 2.0;
/// All heat halves whenever leases have asked for this many budgets.
const HALF_LIFE: f64 = 16.0;
/// Towards that, a lease counts as at least this many pages.
const LEAST_LEASE: f64 = 0.5;
/// One lease by index starts to read this many whole pages of a file, and this many more for each
/// page's worth of its rows.
const FILE_LOADS: usize = 8;

/// Pages' worth of bytes asked for, as of an epoch. A page that loses its frame starts again.
#[derive(Clone, Copy, Default)]
pub(super) struct Heat {
    pages: f32,
    epoch: u32,
}

/// Counts half-lives by the pages asked for, so that it runs alike for large and small leases.
#[derive(Default)]
pub(super) struct Cooling {
    epoch: u32,
    asked: f64,
}

impl Pool {
    fn heat(&self, page: Page) -> f32 {
        let Heat { pages, epoch } = self.slot(page).heat;
        pages / (1u64 << self.cooling.epoch.wrapping_sub(epoch).min(63)) as f32
    }

    fn warm(&mut self, page: Page, by: f32) {
        let heat = Heat { pages: self.heat(page) + by, epoch: self.cooling.epoch };
        self.edit(page, |slot| slot.heat = heat);
    }

    fn cool(&mut self, asked: f64) {
        self.cooling.asked += asked.max(LEAST_LEASE);
        if self.cooling.asked >= HALF_LIFE * self.capacity as f64 {
            self.cooling = Cooling { epoch: self.cooling.epoch.wrapping_add(1), asked: 0.0 };
        }
    }
}

impl Engine {
    fn in_pages(&self, bytes: u64) -> f32 {
        bytes as f32 / self.settings.page_bytes as f32
    }

    /// Counts the ranges of a lease towards their pages.
    pub(super) fn warm_ranges(&mut self, device: Device, ranges: &Ranges) {
        let mut asked = 0.0;
        for part in ranges.iter().flat_map(|(span, _)| span.split(self.settings.page_bytes)) {
            let page = self.table.touch(part.start >> self.page_shift);
            let share = (part.len() as f32 / self.settings.page_bytes as f32).max(LEAST_RANGE);
            self.pools[device.0].warm(page, share);
            asked += f64::from(share);
        }
        self.pools[device.0].cool(asked);
    }

    /// Whether a page with no frame could be used where it is.
    pub(super) fn can_stay_on_host(&self, page: Page, device: Device) -> bool {
        self.settings.in_place
            && self.region_of(page).kind == RegionKind::Paged
            && (self.table[page].has_host_page || self.has_packed_copy(page))
            && self.standing(page, device) == State::Paged
    }

    /// Whether so little of a page with no frame has been used, a lease of `range` included, that
    /// it is not worth an eviction.
    pub(super) fn is_used_sparsely(&self, page: Page, device: Device, range: Span) -> bool {
        let pool = &self.pools[device.0];
        range.len() <= self.settings.page_bytes / SPARSE_PARTS
            && pool.used() >= pool.capacity
            && !pool.slot(page).parked
            && pool.heat(page) < HOT
            && self.can_stay_on_host(page, device)
    }

    /// Counts the bytes that a lease by index asks of each page, and starts to fetch the pages that
    /// have earned it. A failure to get memory only ends the fetching.
    pub(super) fn warm_rows(
        &mut self,
        device: Device,
        asked: &[(u64, u64)],
        supply: &mut dyn Supply,
    ) -> Result<()> {
        for &(address, _) in asked {
            let end = address.checked_add(1).ok_or_else(|| Error::invalid("no such address"))?;
            self.check_span(Span { start: address, end })?;
        }
        let (mut pages, mut total) = (Vec::with_capacity(asked.len()), 0.0);
        for &(address, bytes) in asked {
            let (page, share) =
                (self.table.touch(address >> self.page_shift), self.in_pages(bytes));
            self.pools[device.0].warm(page, share);
            self.note_request(page, true);
            pages.push(page);
            total += f64::from(share);
        }
        self.pools[device.0].cool(total);

        let pool = &self.pools[device.0];
        pages.retain(|&page| pool.slot(page).pins == 0);
        pages.sort_by(|a, b| pool.heat(*b).total_cmp(&pool.heat(*a)));
        let (mut coldest, hottest): (Vec<_>, Vec<_>) =
            pages.iter().partition(|&&page| pool.slot(page).state.is_resident());
        let mut file_loads = (FILE_LOADS as f64 * (1.0 + total)) as usize;
        let mut loaded = Vec::new();
        for page in hottest {
            let (kind, span) = (self.region_of(page).kind, self.page_span(page));
            if self.slot(page, device).state.is_resident()
                || matches!(kind, RegionKind::AlwaysMapped(_))
                || self.belongs_in_place(page, device)
                || !self.holds_data(span)
            {
                continue;
            }
            file_loads = file_loads.saturating_sub((!kind.has_host_pages()).into());
            if file_loads == 0
                || !self.make_room_for(page, device, &mut coldest, supply)
                || !matches!(self.load(page, device, Need::Command, supply), Ok(true))
            {
                break;
            }
            // It may be the policy's next victim, and a page must be mapped before it is evicted.
            self.pools[device.0].edit(page, |slot| slot.pins += 1);
            loaded.push(page);
        }
        loaded.sort_unstable_by_key(|&page| self.table[page].number);
        self.map_and_fill(device, &loaded);
        loaded.iter().for_each(|&page| self.pools[device.0].edit(page, |slot| slot.pins -= 1));
        Ok(())
    }

    /// Sees that a frame is free, if `page` deserves one. The page that leaves is the policy's
    /// victim or, if that is hotter, the last of `coldest`.
    fn make_room_for(
        &mut self,
        page: Page,
        device: Device,
        coldest: &mut Vec<Page>,
        supply: &mut dyn Supply,
    ) -> bool {
        let pool = &mut self.pools[device.0];
        if pool.used() < pool.capacity {
            return true;
        }
        while coldest.pop_if(|page| pool.slot(*page).state != State::Paged).is_some() {}
        let named =
            pool.victim(true, &[]).filter(|&page| pool.slot(page).state != State::Preferred);
        let pool = &self.pools[device.0];
        let bar = |victim: Page| match self.holds_data(self.page_span(victim)) {
            true => HOT.max(MARGIN * pool.heat(victim)),
            false => 0.0,
        };
        let victims = named.into_iter().chain(coldest.last().copied());
        let victim = victims.min_by(|a, b| bar(*a).total_cmp(&bar(*b)));
        let victim = victim.filter(|&victim| pool.heat(page) >= bar(victim));
        victim.is_some_and(|victim| self.evict(victim, device, supply).is_ok())
    }
}
