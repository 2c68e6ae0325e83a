//! Acting on the prefetcher's predictions.
//!
//! The walk along the predicted order ends when enough pages are on their way to keep the link
//! busy, and the next lease is covered. Resident pages on the way are kept from eviction.

use smallvec::SmallVec;

use super::placement::Need;
use super::pool::{State, catch_panic};
use super::{Engine, RegionKind, Supply};
use crate::Device;
use crate::policy::Page;
use crate::prefetch::Lookahead;

/// How many pages the walk may pass for each that it may fetch.
const HORIZON: usize = 12;

struct Walk<'a> {
    engine: &'a Engine,
    device: Device,
    /// Pages that may still be fetched, counting those fetched earlier and not yet used.
    allowance: usize,
    /// Pages to pass whatever the allowance.
    cover: usize,
    /// Pages that may still be passed.
    horizon: usize,
    fetch: SmallVec<[u64; 8]>,
    keep: SmallVec<[Page; 64]>,
}

impl Walk<'_> {
    fn wants_more(&self) -> bool {
        self.horizon > 0 && (self.allowance > 0 || self.cover > 0)
    }
}

impl Lookahead for Walk<'_> {
    fn is_resident(&self, number: u64) -> bool {
        let page = self.engine.table.find(number);
        page.is_some_and(|page| self.engine.slot(page, self.device).is_on_device())
    }

    fn expect(&mut self, number: u64) -> bool {
        if !self.wants_more() {
            return false;
        }
        self.horizon -= 1;
        self.cover = self.cover.saturating_sub(1);
        let page = self.engine.table.find(number);
        let on_its_way = match page.map(|page| (page, self.engine.slot(page, self.device))) {
            Some((page, slot)) if slot.is_on_device() => {
                let repeated = self.keep.last() == Some(&page);
                self.keep.push(page);
                slot.prefetched && !repeated
            }
            _ => {
                let new = self.fetch.last() != Some(&number)
                    && self.engine.is_worth_fetching(number, page, self.device);
                self.fetch.extend(new.then_some(number));
                new
            }
        };
        self.allowance = self.allowance.saturating_sub(on_its_way.into());
        self.wants_more()
    }
}

impl Engine {
    /// Prefetches after a request for `pages` pages. A failure only ends the prefetching.
    pub(super) fn look_ahead(&mut self, device: Device, pages: usize, supply: &mut dyn Supply) {
        let pool = &mut self.pools[device.0];
        if self.homes == 0 && pool.resident + pool.parked == self.table.len() {
            return;
        }
        let Some(reach) = pool.call_prefetcher(|prefetcher| prefetcher.reach()) else { return };
        let room = pool.capacity.saturating_sub(pool.held);
        // The page in use is one of the frames in flight.
        let allowance = pool.depth().saturating_sub(1).max(reach).min(room / 2);
        let cover = pages.min(pool.pipelined_pages());
        // Kept pages cannot be victims, so the walk leaves most of a small device alone.
        let horizon = (HORIZON * allowance + cover).min((room / 4).max(allowance));
        let Some(mut prefetcher) = pool.lend_prefetcher() else { return };

        let (fetch, keep) = Default::default();
        let mut walk = Walk { engine: self, device, allowance, cover, horizon, fetch, keep };
        let sound = !walk.wants_more() || catch_panic(|| prefetcher.predict(&mut walk)).is_some();
        let Walk { fetch, keep, .. } = walk;
        let pool = &mut self.pools[device.0];
        pool.return_prefetcher(prefetcher, sound);

        let turn = pool.turn;
        keep.iter().for_each(|&page| pool.edit(page, |slot| slot.kept_at = turn));
        let mut loaded = SmallVec::<[Page; 8]>::new();
        for number in fetch {
            let page = self.table.touch(number);
            let slot = self.slot(page, device);
            if slot.state != State::Absent || slot.parked {
                continue;
            }
            if self.head_to_fetch(page).is_some() {
                if self.prefetch_parked(page, supply) { continue } else { break }
            }
            if !matches!(self.load(page, device, Need::Guess, supply), Ok(true)) {
                break;
            }
            self.pools[device.0].edit(page, |slot| slot.kept_at = turn);
            loaded.push(page);
        }
        self.map_and_fill(device, &loaded);
    }

    fn is_worth_fetching(&self, number: u64, page: Option<Page>, device: Device) -> bool {
        if number >= (1 << 63) >> self.page_shift {
            return false;
        }
        let span = self.span_of_number(number);
        let movable = |page| {
            self.slot(page, device).state == State::Absent
                && !self.belongs_in_place(page, device)
                // Another device may be working on it, and would have to fetch it back.
                && self.devices().all(|other| !self.is_dirty(span, other))
        };
        self.regions
            .get(&span.region())
            .is_some_and(|region| !matches!(region.kind, RegionKind::AlwaysMapped(_)))
            && self.holds_data(span)
            && (device == Device(0) || !self.heap.holds(span.start))
            && page.is_none_or(movable)
            && !self.users.stored(span).any(|(_, users)| users.writing)
    }
}
