//! Choosing the page of the heap that gives up its frame.
//!
//! A page's own last frame comes first, since a remap among write-backs takes as long as a copy.
//! Then the order is that in which frames are ready: empty ones, then saved ones as their copies end.
//! Only when the plan has offered none is a page that holds data chosen on the spot.

use std::cmp::Reverse;

use super::DEVICE;
use super::forecast::UNKNOWN;
use super::queues::Queue;
use crate::Device;
use crate::engine::placement::Need;
use crate::engine::pool::State;
use crate::engine::{Engine, Supply};
use crate::policy::Page;

/// The cushion grows by this many frames when none is on offer, up to one frame in so many.
const CUSHION_GAIN: usize = 4;
const CUSHION_SHARE: usize = 16;
/// How many saved pages are looked at for one that is needed late enough to give up its frame.
const SEARCH: usize = 32;
/// A search of all pages picks at least one frame in this many, so that it is rare.
const BATCH_SHARE: usize = 128;
/// A page that needs no write-back counts as this many times further from its next use.
const CLEAN_WEIGHT: u64 = 4;

impl Engine {
    /// How many launches away a page of the heap is thought to be from its next use. One that is
    /// late, or was never dated, is taken to stay idle for as long again.
    pub(in crate::engine) fn distance(&self, page: Page) -> u64 {
        self.heap.forecast.distance(page)
    }

    /// The planned pages that are in no queue and are needed last: `count` or more, if so many exist.
    pub(super) fn furthest(&self, count: usize) -> Vec<Page> {
        let idle = self.heap.pages.iter().copied().filter(|&page| {
            let slot = self.slot(page, DEVICE);
            slot.state == State::Planned && slot.pins == 0 && self.heap.queues.of(page).is_none()
        });
        let weight = |page: Page| if self.table[page].has_host_page { CLEAN_WEIGHT } else { 1 };
        let mut ranked: Vec<_> =
            idle.map(|page| (Reverse(self.distance(page) * weight(page)), page)).collect();
        let count = count.max(self.frames_to_plan() / BATCH_SHARE);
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
        let due = match page {
            Some(page) if need == Need::Guess && self.heap.planned => {
                self.heap.forecast.outlook(page).due.min(UNKNOWN - 1)
            }
            _ => 0,
        };
        let own = page.and_then(|page| self.own_frame(page, due));
        if own.is_some() || !self.heap.planned {
            return own.or_else(|| self.empty_frame(0));
        }
        if need == Need::Guess {
            // Earlier needs get the frames that are ready first.
            let earlier = self.heap.claims.up_to(due);
            return match earlier.checked_sub(self.heap.queues.len(Queue::Empty)) {
                None => self.empty_frame(due).or_else(|| self.saved_frame(0, due)),
                Some(earlier) => self.saved_frame(earlier, due),
            };
        }
        let reserved = || self.heap.queues.iter(Queue::Reserved).next_back().map(|(_, page)| page);
        let offered = self.empty_frame(0).or_else(|| self.saved_frame(0, 0)).or_else(reserved);
        if offered.is_some() {
            return offered;
        }
        let most = self.frames_to_plan() / CUSHION_SHARE;
        self.heap.queues.cushion = most.min(self.heap.queues.cushion + CUSHION_GAIN);
        let furthest = self.furthest(1);
        furthest.iter().for_each(|&page| self.save_early(page, supply));
        self.saved_frame(0, 0).or(furthest.first().copied())
    }

    /// The page that has the frame which `page` had last, if that is on offer until launch `due`,
    /// or 0 for the present one. The frame is then still mapped at the address of `page`.
    pub(super) fn own_frame(&self, page: Page, due: u64) -> Option<Page> {
        let queues = &self.heap.queues;
        let holder = *queues.holders.get(&self.slot(page, DEVICE).frame)?;
        let is_offered = match queues.place(holder)? {
            (Queue::Empty, needed) => needed > due,
            // A fetch that waited for a write-back would hold up those behind it.
            (Queue::Saved, _) => due == 0,
            _ => false,
        };
        is_offered.then_some(holder)
    }

    /// The empty page that is needed last, if that is after launch `due`.
    fn empty_frame(&self, due: u64) -> Option<Page> {
        let last = self.heap.queues.iter(Queue::Empty).next_back();
        last.filter(|(needed, _)| *needed > due).map(|(_, page)| page)
    }

    /// The first saved page after `skipped` others that is needed after launch `due`.
    fn saved_frame(&self, skipped: usize, due: u64) -> Option<Page> {
        let saved = self.heap.queues.iter(Queue::Saved).skip(skipped).take(SEARCH);
        saved.map(|(_, page)| page).find(|&page| self.heap.forecast.outlook(page).due > due)
    }
}
