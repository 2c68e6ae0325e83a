//! Acting on the forecast: write-backs right after a page's last use, and loads in order of need.
//!
//! A page that is written back keeps its frame until another needs it, so a wrong forecast costs a
//! copy and no miss. Outputs get their frames when they are launched on, and fetches leave enough
//! for those that come first. Evictions that were not planned build up a cushion of saved frames.

use smallvec::SmallVec;

use super::DEVICE;
use super::forecast::{Fate, LATE, Outlook, UNKNOWN};
use super::queues::Queue;
use crate::engine::placement::Need;
use crate::engine::pool::State;
use crate::engine::{Engine, Supply};
use crate::policy::Page;

/// One frame in this many is left out of the plan, for copies in flight.
const RESERVE: usize = 32;
/// The cushion shrinks by a frame in this many launches.
const CUSHION_LIFE: u64 = 4;
/// A launch starts this many more loads than it has pages, at most.
const BURST: usize = 8;
/// A fetch may go before one that is needed sooner by this share of the time left, and by so many.
const LEEWAY_SHARE: u64 = 6;
const OVERTAKERS: usize = 128;
/// One frame in this many may stand idle while a page waits for its own.
const IDLE_SHARE: usize = 16;
/// A page that may get a new neighbour is written back only after this many launches.
const COOLING: u64 = 16;

impl Engine {
    /// The frames that the heap's unpinned pages share.
    pub(super) fn frames_to_plan(&self) -> usize {
        let pool = &self.pools[DEVICE.0];
        pool.capacity.saturating_sub(self.heap.pinned_pages + pool.for_packing)
    }

    /// The frames that a plan may fill. The rest are for copies in flight.
    fn planned_frames(&self) -> usize {
        let frames = self.frames_to_plan();
        frames - frames / RESERVE
    }

    pub(super) fn note_launch(&mut self) {
        let frames = self.planned_frames();
        self.heap.forecast.learn(&self.heap.named, frames);
    }

    /// Dates the pages of the launch that has ended, and writes back those that should leave.
    pub(super) fn predict_named(&mut self, supply: &mut dyn Supply) {
        self.heap.forecast.predict(
            &self.heap.named,
            &self.heap.arguments,
            self.settings.page_bytes,
        );
        let now = self.heap.forecast.now();
        while let Some(&(used, page)) = self.heap.queues.cooling.front()
            && used + COOLING <= now
        {
            self.heap.queues.cooling.pop_front();
            if self.heap.forecast.last_use(page) == used && self.should_leave(page) {
                self.save_early(page, supply);
            }
        }
        for index in 0..self.heap.named.len() {
            let page = self.heap.named[index];
            if !self.should_leave(page) {
                continue;
            }
            // A launch that finds its page among the write-backs waits for all that are ahead of it.
            match self.heap.forecast.outlook(page).doubtful {
                true => self.heap.queues.cooling.push_back((now, page)),
                false => self.save_early(page, supply),
            }
        }
    }

    fn should_leave(&self, page: Page) -> bool {
        self.heap.forecast.outlook(page).fate == Fate::Leaves
            && self.slot(page, DEVICE).state == State::Planned
            && self.heap.queues.of(page).is_none()
            && self.heap.tenants(page).live > 0
    }

    /// Starts a page's write-back and offers its frame, if there is a host page to spare.
    pub(super) fn save_early(&mut self, page: Page, supply: &mut dyn Supply) {
        self.save_packed(page, supply);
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
        let resident = state.is_resident();
        if resident && outlook.refilled_soon {
            return heap.queues.insert(Queue::Reserved, outlook.due, page);
        }
        if resident {
            heap.queues.insert(Queue::Empty, outlook.due, page);
        }
        if outlook.due != UNKNOWN {
            heap.claims.add(outlook.due);
        }
    }

    /// Queues a page that has no frame for one, if its data is expected to be used.
    fn want(&mut self, page: Page) {
        let heap = &mut self.heap;
        let Outlook { due, freed_first, .. } = heap.forecast.outlook(page);
        if due != UNKNOWN
            && due > heap.forecast.now()
            && !freed_first
            && heap.tenants(page).live > 0
        {
            heap.queues.insert(Queue::Wanted, due, page);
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
        self.date_ahead();
        let now = self.heap.forecast.now();
        self.heap.claims.expire(now);
        let is_late = |(due, _): &(u64, Page)| *due < now.saturating_sub(LATE);
        for queue in [Queue::Reserved, Queue::Empty] {
            while let Some((_, page)) = { self.heap.queues.iter(queue).next() }.filter(is_late) {
                self.heap.queues.insert(Queue::Empty, UNKNOWN, page);
            }
        }
        while let Some((_, page)) = { self.heap.queues.iter(Queue::Wanted).next() }.filter(is_late)
        {
            self.heap.queues.remove(page);
        }
        // Steps run in order, so a long burst of remaps would hold up the next write-backs.
        for _ in 0..BURST + self.heap.named.len() {
            let Some(page) = self.next_fetch() else { break };
            if !matches!(self.fetch(page, Need::Guess, supply), Ok(true)) {
                break;
            }
        }
        self.heap.queues.cushion =
            self.heap.queues.cushion.saturating_sub(usize::from(now.is_multiple_of(CUSHION_LIFE)));
        let lacking = self.heap.queues.cushion.saturating_sub(self.frames_on_offer());
        if lacking > 0 && self.host_room() > 0 {
            for page in self.furthest(lacking) {
                self.save_early(page, supply);
            }
        }
    }

    /// The page to fetch now, if a frame is on offer that no earlier need claims.
    ///
    /// A remap stops the program's launches, and waits for the address's last user. So while there
    /// is time, pages that can have their old frames back go first, and the others wait for theirs.
    fn next_fetch(&mut self) -> Option<Page> {
        let (due, first) = self.heap.queues.iter(Queue::Wanted).next()?;
        let spoken_for = self.heap.claims.up_to(due) + self.heap.queues.cushion;
        let spare = self.frames_on_offer().checked_sub(spoken_for).filter(|spare| *spare > 0)?;
        let leeway = due.saturating_sub(self.heap.forecast.now()) / LEEWAY_SHARE;
        let searched = if self.heap.queues.has_news { OVERTAKERS } else { 1 };
        let close = self.heap.queues.iter(Queue::Wanted).take(searched);
        let mut close = close.take_while(|(other, _)| *other <= due + leeway);
        let revived = close.find(|&(due, page)| self.own_frame(page, due).is_some());
        drop(close);
        self.heap.queues.has_news = revived.is_some();
        let is_pressing = leeway == 0 || spare > self.frames_to_plan() / IDLE_SHARE;
        revived.map(|(_, page)| page).or(is_pressing.then_some(first))
    }

    /// Corrects the dates of the blocks that the coming launches will use.
    fn date_ahead(&mut self) {
        let heap = &mut self.heap;
        let lives = |&(block, start, ..): &(u64, u64, usize, u64)| {
            heap.blocks.range(..=start).next_back().is_some_and(|(_, at)| at.history.block == block)
        };
        let coming: SmallVec<[_; 16]> = heap.forecast.scout().filter(lives).collect();
        for (_, start, pages, due) in coming {
            for number in (start >> self.page_shift..).take(pages) {
                let page = self.table.touch(number);
                if self.heap.forecast.expect(page, due)
                    && self.slot(page, DEVICE).state == State::Absent
                {
                    self.want(page);
                }
            }
        }
    }

    fn frames_on_offer(&self) -> usize {
        let pool = &self.pools[DEVICE.0];
        pool.capacity.saturating_sub(pool.used())
            + self.heap.queues.len(Queue::Empty)
            + self.heap.queues.len(Queue::Saved)
    }
}
