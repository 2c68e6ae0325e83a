//! Acting on the forecast: write-backs right after a page's last use, and loads in order of need.
//!
//! A page that is written back keeps its frame until another needs it, so a wrong forecast costs a
//! copy and no miss. Misses build up a cushion of such frames, for a phase that was never seen.

use super::DEVICE;
use super::forecast::{Fate, UNKNOWN};
use super::queues::Queue;
use crate::Device;
use crate::engine::placement::Need;
use crate::engine::pool::State;
use crate::engine::{Engine, Supply};
use crate::policy::Page;

/// One frame in this many is left out of the plan, for copies in flight.
const RESERVE: usize = 32;
/// The cushion is at most one frame in this many.
const CUSHION: usize = 16;
/// A launch starts this many more loads than it has pages, at most.
const BURST: usize = 8;
/// A page that is this many launches late is no longer expected.
const LATE: u64 = 16;
/// How many saved pages are looked at for one that is needed late enough to give up its frame.
const SEARCH: usize = 32;

impl Engine {
    /// The frames that the heap's unpinned pages share.
    fn frames_to_plan(&self) -> usize {
        self.pools[DEVICE.0].capacity.saturating_sub(self.heap.pinned_pages)
    }

    /// The frames that a plan may fill. The rest are for copies in flight.
    fn planned_frames(&self) -> usize {
        let frames = self.frames_to_plan();
        frames - frames / RESERVE
    }

    pub(super) fn note_launch(&mut self, missing: usize) {
        let (frames, most) = (self.planned_frames(), self.frames_to_plan() / CUSHION);
        let heap = &mut self.heap;
        heap.forecast.learn(&heap.named, frames);
        let cushion = &mut heap.queues.cushion;
        *cushion = (*cushion + missing).min(most);
    }

    /// Dates the pages of the launch that has ended, and writes back those that should leave.
    pub(super) fn predict_named(&mut self, supply: &mut dyn Supply) {
        self.heap.forecast.predict(&self.heap.named);
        for index in 0..self.heap.named.len() {
            let page = self.heap.named[index];
            if self.heap.forecast.outlook(page).fate == Fate::Leaves
                && self.slot(page, DEVICE).state == State::Planned
                && self.heap.queues.of(page).is_none()
            {
                self.save_early(page, supply);
            }
        }
    }

    /// Starts a page's write-back and offers its frame, if there is a host page to spare.
    fn save_early(&mut self, page: Page, supply: &mut dyn Supply) {
        if self.is_dirty(self.page_span(page), DEVICE) {
            let room = self.table[page].has_host_page || self.host_room() > 0;
            if !room || self.commit(page, supply).is_err() {
                return;
            }
            self.write_back(page, DEVICE);
        }
        self.heap.queues.push_saved(page);
    }

    /// Offers the frame of a page that has no block left, unless it is needed again soon.
    pub(super) fn note_vacancy(&mut self, page: Page) {
        let (frames, state) = (self.planned_frames(), self.slot(page, DEVICE).state);
        let heap = &mut self.heap;
        heap.queues.remove(page);
        if heap.planned {
            heap.forecast.note_vacancy(page, frames);
        }
        let outlook = heap.forecast.outlook(page);
        if state == State::Absent {
            self.want(page);
        } else if !outlook.refilled_soon {
            heap.queues.insert(Queue::Empty, outlook.due, page);
        }
    }

    /// Queues a page that has no frame for one, if it is expected.
    fn want(&mut self, page: Page) {
        let heap = &mut self.heap;
        let outlook = heap.forecast.outlook(page);
        let dying = outlook.freed_first && heap.tenants(page).live > 0;
        if outlook.due != UNKNOWN && outlook.due > heap.forecast.now() && !dying {
            heap.queues.insert(Queue::Wanted, outlook.due, page);
        }
    }

    /// Follows a page of the heap as it gets a frame or loses it.
    pub(in crate::engine) fn note_heap_move(&mut self, page: Page) {
        if !self.is_in_heap(page) {
            return;
        }
        self.heap.queues.remove(page);
        let slot = self.slot(page, DEVICE);
        if slot.state.is_resident() {
            self.heap.queues.holders.insert(slot.frame, page);
        } else {
            self.want(page);
        }
    }

    /// Loads the pages that are needed next, and keeps the cushion filled.
    pub(super) fn work_ahead(&mut self, supply: &mut dyn Supply) {
        let now = self.heap.forecast.now();
        // Steps run in order, so a long burst of remaps would hold up the next write-backs.
        for _ in 0..BURST + self.heap.named.len() {
            let Some((due, page)) = self.heap.queues.iter(Queue::Wanted).next() else { break };
            if due + LATE < now {
                self.heap.queues.remove(page);
            } else if self.frames_on_offer() <= self.heap.queues.cushion
                || !matches!(self.fetch(page, Need::Guess, supply), Ok(true))
            {
                self.heap.queues.cushion = self.heap.queues.cushion.saturating_sub(1);
                break;
            }
        }
        let lacking = self.heap.queues.cushion.saturating_sub(self.frames_on_offer());
        if lacking > 0 && self.host_room() > 0 {
            for page in self.furthest(lacking, |_, live| live) {
                self.save_early(page, supply);
            }
        }
    }

    fn frames_on_offer(&self) -> usize {
        let pool = &self.pools[DEVICE.0];
        pool.capacity.saturating_sub(pool.resident) + self.heap.queues.supply()
    }

    /// How many launches away a page of the heap is thought to be from its next use. One that is
    /// late, or was never dated, is taken to stay idle for as long again.
    pub(in crate::engine) fn distance(&self, page: Page) -> u64 {
        self.heap.forecast.distance(page)
    }

    /// At least `count` planned pages, if there are so many, that are not on offer and are needed
    /// last. It looks at every page, so it takes enough to make that rare.
    fn furthest(&self, count: usize, allowed: impl Fn(Page, bool) -> bool) -> Vec<Page> {
        let heap = &self.heap;
        let idle = heap.pages.iter().copied().filter(|&page| {
            let slot = self.slot(page, DEVICE);
            slot.state == State::Planned
                && slot.pins == 0
                && heap.queues.of(page).is_none()
                && allowed(page, heap.tenants(page).live > 0)
        });
        let mut ranked: Vec<_> = idle.map(|page| (!self.distance(page), page)).collect();
        let count = count.max(self.frames_to_plan() / 128);
        if count < ranked.len() {
            ranked.select_nth_unstable(count);
            ranked.truncate(count);
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(_, page)| page).collect()
    }

    /// The page of the heap that should give its frame to `page`, or up altogether.
    pub(in crate::engine) fn heap_victim(
        &mut self,
        device: Device,
        page: Option<Page>,
        need: Need,
        supply: &mut dyn Supply,
    ) -> Option<Page> {
        if !self.heap.paging || device != DEVICE {
            return None;
        }
        if need == Need::Guess {
            let page = page?;
            let due = self.heap.forecast.outlook(page).due;
            return self.offered(Some(page), if self.heap.planned { due } else { 0 });
        }
        if let Some(victim) = self.offered(page, 0) {
            return Some(victim);
        }
        if !self.heap.planned {
            return None;
        }
        let empty = self.furthest(1, |_, live| !live);
        for &page in &empty {
            self.heap.queues.insert(Queue::Empty, self.heap.forecast.outlook(page).due, page);
        }
        if let Some(&victim) = empty.first() {
            return Some(victim);
        }
        let furthest = self.furthest(1, |_, _| true);
        furthest.iter().for_each(|&page| self.save_early(page, supply));
        self.offered(page, 0).or(furthest.first().copied())
    }

    /// A page on offer that is needed after launch `due`, to give its frame to `page`.
    fn offered(&self, page: Option<Page>, due: u64) -> Option<Page> {
        let Self { heap, .. } = self;
        let due_of = |page| heap.forecast.outlook(page).due;
        let later = |other: &Page| {
            let slot = self.slot(*other, DEVICE);
            due_of(*other) > due && slot.pins == 0 && slot.state != State::Fixed
        };
        // The frame that the page had last is still mapped at its address.
        let frame = page.map(|page| self.slot(page, DEVICE).frame);
        let holder = frame.and_then(|frame| heap.queues.holders.get(&frame)).copied();
        let own = holder.filter(|holder| {
            matches!(heap.queues.of(*holder), Some(Queue::Empty)) && later(holder)
        });
        let pages = |queue| heap.queues.iter(queue).map(|(_, page)| page);
        let empty = pages(Queue::Empty).rev().take(SEARCH).find(later);
        let saved = pages(Queue::Saved).take(SEARCH).find(later);
        own.or(empty).or(saved)
    }
}
