//! The expert for mixed work: it evicts the page with the poorest odds of a hit.
//!
//! A page's class says how often it has lately been used, and how long its last gap was. The
//! [`Table`] learns from all pages, resident or not, when each class returns. So it keeps the newest
//! pages of a drifting set, the popular ones of a skewed set and part of a loop, in one device.

mod table;

use self::table::Table;
use crate::cache::warm;
use crate::policy::list::grown;
use crate::policy::{Page, Policy, Setting};

/// How many resident pages are looked at for each victim, besides the last search's runners-up.
const SAMPLE: usize = 32;
/// A gap under the capacity over this is part of one use.
const BRIEF: u32 = 16;
/// A gap of this many capacities halves the count of uses.
const HALVING: f32 = 40.0;
const ONE_USE: u16 = 256;
/// The class of a page that has had only one use, of several requests.
const BURST: u8 = 1;

#[derive(Clone, Copy, Default)]
struct Record {
    last: u32,
    /// In `residents`, while it is resident.
    place: u32,
    /// A fading count, of [`ONE_USE`]; 0 for a page never requested.
    uses: u16,
    class: u8,
}

/// Repeats part of the record, so that a search reads consecutive memory.
#[derive(Clone, Copy)]
struct Resident {
    page: Page,
    last: u32,
    class: u8,
}

#[derive(Default)]
pub(super) struct Odds {
    table: Table,
    records: Vec<Record>,
    residents: Vec<Resident>,
    capacity: u32,
    now: u32,
    /// Requests since the last census, and until the next.
    elapsed: u32,
    interval: u32,
    hand: usize,
    runners_up: [u32; 2],
}

impl Odds {
    /// Moves the page to its next class.
    #[inline]
    fn request(&mut self, page: Page) -> Record {
        self.elapsed += 1;
        if self.elapsed > self.interval {
            self.census();
        }
        self.now = self.now.wrapping_add(1);
        let record = grown(&mut self.records, page.index());
        let gap = self.now.wrapping_sub(std::mem::replace(&mut record.last, self.now));
        if record.uses == 0 {
            record.uses = ONE_USE;
            return *record;
        }
        self.table.end_wait(record.class, gap, true);
        let brief = (self.capacity / BRIEF).max(1);
        if gap < brief {
            record.class = record.class.max(BURST);
        } else {
            let span = HALVING * self.capacity as f32;
            let faded = f32::from(record.uses) * span / (span + gap as f32);
            record.uses = (faded as u16).saturating_add(ONE_USE);
            let length = ((gap.ilog2() - brief.ilog2()) / 2).min(6) + 1;
            record.class = (8 * length + (record.uses / ONE_USE).ilog2()) as u8;
        }
        *record
    }

    /// Comes seldom enough to take constant time a request, and more often at first.
    #[cold]
    fn census(&mut self) {
        let known = self.records.iter().filter(|record| record.uses > 0);
        let pages = known.map(|record| (record.class, self.now.wrapping_sub(record.last)));
        self.table.census(pages, std::mem::take(&mut self.elapsed));
        let growing = (self.interval + self.interval / 8 + 8).min(1024);
        self.interval = growing.max(self.capacity / 2).max(self.records.len() as u32 / 4);
    }

    fn enter(&mut self, page: Page, last: u32, class: u8) {
        grown(&mut self.records, page.index()).place = self.residents.len() as u32;
        self.residents.push(Resident { page, last, class });
    }
}

impl Policy for Odds {
    fn configure(&mut self, setting: Setting) {
        self.capacity = setting.capacity.min(1 << 30) as u32;
        self.table.configure(self.capacity);
    }

    #[inline]
    fn hit(&mut self, page: Page) {
        let Record { last, class, place, .. } = self.request(page);
        self.residents[place as usize] = Resident { page, last, class };
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        let Record { last, class, .. } = self.request(page);
        self.enter(page, last, class);
    }

    fn prefetched(&mut self, page: Page) {
        self.enter(page, self.now, 0);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let newest = self.residents.len().checked_sub(1)?;
        // The three poorest, each as its worth above its place.
        let mut poorest = [u64::MAX; 3];
        let consider = |poorest: &mut [u64; 3], place: usize| {
            let Resident { page, last, class } = self.residents[place];
            let worth = self.table.worth(class, self.now.wrapping_sub(last));
            let key = u64::from(worth.to_bits()) << 32 | place as u64;
            let [first, second, third] = *poorest;
            if key < third && key != first && key != second && evictable(page) {
                *poorest = [first.min(key), second.min(first.max(key)), second.max(key)];
            }
        };
        consider(&mut poorest, newest);
        for place in self.runners_up {
            consider(&mut poorest, newest.min(place as usize));
        }
        let mut hand = self.hand;
        for looked in 0..=newest {
            if looked >= SAMPLE && poorest[0] != u64::MAX {
                break;
            }
            hand = if hand < newest { hand + 1 } else { 0 };
            consider(&mut poorest, hand);
        }
        let [victim, second, third] = poorest.map(|key| key as u32);
        // The newest will take the victim's place.
        let moved = |place| if place as usize == newest { victim } else { place };
        (self.hand, self.runners_up) = (hand, [moved(second), moved(third)]);
        self.residents.get(victim as usize).map(|resident| resident.page)
    }

    fn warm(&self, pages: &[Page]) {
        pages.iter().for_each(|page| warm(&self.records, page.index()));
    }

    fn warm_further(&self, pages: &[Page]) {
        let records = pages.iter().filter_map(|page| self.records.get(page.index()));
        records.for_each(|record| warm(&self.residents, record.place as usize));
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        let place = self.records[page.index()].place;
        self.residents.swap_remove(place as usize);
        if let Some(moved) = self.residents.get(place as usize) {
            self.records[moved.page.index()].place = place;
        }
    }

    fn forget(&mut self, page: Page) {
        let record = std::mem::take(grown(&mut self.records, page.index()));
        if record.uses > 0 {
            self.table.end_wait(record.class, self.now.wrapping_sub(record.last), false);
        }
    }
}
