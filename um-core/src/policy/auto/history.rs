//! Predicts, at each request, the gap until that page's next request. Time counts requests.
//!
//! The [`Order`] finds the earlier stretch that the requests are repeating, and the gap that
//! followed the same request there is the prediction. Failing that, the page's last gap stands in.

use bitvec::vec::BitVec;

use crate::cache::warm;
use crate::policy::list::grown;
use crate::policy::{Page, Setting};
use crate::prefetch::order::{LONGEST_LOG, Order};

/// Longer gaps count as this long, which keeps every due time comparable on a wrapping clock.
const LONGEST_GAP: u32 = 1 << 29;
/// Stands for no prediction after one brief gap.
const BURST: u32 = u32::MAX;
const SHORTEST_LOG: usize = 1 << 8;
const ALWAYS: u32 = 1 << 16;
/// How many right predictions it takes to win back the trust that a wrong one costs.
const COST_OF_ERROR: f32 = 10.0;

#[derive(Clone, Copy, Default)]
struct Record {
    /// 0 for a page never requested.
    last: u32,
    /// The gap predicted at `last`, or 0; or [`BURST`].
    next: u32,
}

impl Record {
    fn prediction(self) -> Option<u32> {
        (1..BURST).contains(&self.next).then_some(self.next)
    }
}

/// How predictable the requests are at present.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Predictability {
    #[default]
    Irregular,
    /// Predictions are coming true.
    Regular,
    /// Regular, and the last request completed the first whole repetition of a period that is
    /// no shorter than the capacity.
    Settled,
}

/// What one request showed.
pub(super) struct Seen {
    /// The gap that it ended.
    pub gap: Option<u32>,
    /// What had been predicted for that gap.
    pub foretold: Option<u32>,
    /// The gap predicted to follow it.
    pub next: Option<u32>,
}

pub(super) struct History {
    now: u32,
    records: Vec<Record>,
    order: Order<u32>,
    /// For each place in the order's log, the gap that followed that request, or 0.
    gaps: Vec<u32>,
    /// The recent share of reuses that came when predicted or in the known order, of [`ALWAYS`].
    regularity: u32,
    regular: bool,
    /// Rises by 1 over a capacity of right predictions. It falls to -1, so that a short regular
    /// stretch in irregular work earns none.
    trust: f32,
    /// Predictions that have come true.
    rights: u32,
    capacity: usize,
    /// How many requests in a row the order has foreseen.
    streak: usize,
    brief: u32,
    /// Whether two brief gaps predict a third. If so, a page is overdue as soon as its burst ends,
    /// which saves misses but leaves nothing to spread.
    bursts_go_on: bool,
}

impl History {
    /// A history of one page in `2^thinning`. Its log is as much shorter, so that it learns no
    /// period that the full history cannot.
    pub fn sampled(thinning: u32) -> Self {
        let order = Order::new((LONGEST_LOG >> thinning).max(SHORTEST_LOG));
        Self {
            now: 0,
            records: Vec::new(),
            order,
            gaps: Vec::new(),
            regularity: ALWAYS,
            regular: true,
            trust: 1.0,
            rights: 0,
            capacity: 1,
            streak: 0,
            brief: 0,
            bursts_go_on: true,
        }
    }

    pub fn configure(&mut self, setting: Setting) {
        self.capacity = setting.capacity;
        self.brief = (setting.capacity / 4).clamp(3, 40) as u32;
        self.bursts_go_on = setting.depth == 0;
    }

    /// A gap shorter than this is part of one burst of uses, and says nothing about the next burst.
    pub fn brief(&self) -> u32 {
        self.brief
    }

    pub fn warm(&self, pages: &[Page]) {
        pages.iter().for_each(|page| warm(&self.records, page.index()));
    }

    pub fn knows(&self, page: Page) -> bool {
        self.records.get(page.index()).is_some_and(|record| record.last != 0)
    }

    /// When the page's next request is predicted.
    pub fn due(&self, page: Page) -> Option<u32> {
        let record = self.records.get(page.index())?;
        record.prediction().map(|gap| record.last.wrapping_add(gap))
    }

    pub fn now(&self) -> u32 {
        self.now
    }

    /// The time since the last request for a page that has had one.
    pub fn age(&self, page: Page) -> u32 {
        self.now.wrapping_sub(self.records[page.index()].last)
    }

    /// Whether the page has just been used in quick succession, with no prediction.
    pub fn is_in_burst(&self, page: Page) -> bool {
        self.records[page.index()].next == BURST && self.age(page) < self.brief
    }

    pub fn predictability(&self) -> Predictability {
        match self.regular {
            false => Predictability::Irregular,
            true if self.order.period() == Some(self.streak) && self.streak >= self.capacity => {
                Predictability::Settled
            }
            true => Predictability::Regular,
        }
    }

    /// From 0 to 1.
    pub fn trust(&self) -> f32 {
        self.trust.max(0.0)
    }

    pub fn rights(&self) -> u32 {
        self.rights
    }

    fn judge(&mut self, right: bool) {
        let change = if right { 1.0 } else { -COST_OF_ERROR };
        self.trust = (self.trust + change / self.capacity as f32).clamp(-1.0, 1.0);
        self.rights = self.rights.saturating_add(right.into());
        self.regularity = self.regularity - self.regularity / 64 + u32::from(right) * ALWAYS / 64;
        self.regular = self.regularity > if self.regular { ALWAYS / 2 } else { ALWAYS / 4 * 3 };
    }

    /// Once, when the order has followed a new period for long enough to trust it: predicts each
    /// page of the coming lap anew, and returns a bit for each request, set if it is a page's first
    /// there. That takes constant time for each request followed.
    #[inline]
    pub fn new_lap(&mut self) -> Option<BitVec> {
        let period = self.order.period().filter(|period| self.streak == period / 16 + 8)?;
        let mut firsts = BitVec::repeat(true, period);
        for (at, page) in self.order.upcoming().enumerate() {
            let gap = self.order.place(period - at).map_or(0, |place| self.gaps[place]) as usize;
            let record = &mut self.records[page as usize];
            if record.last == 0 {
                firsts.set(at, false);
            } else if firsts[at] {
                let age = self.now.wrapping_sub(record.last);
                record.next = age.saturating_add(at as u32 + 1).min(LONGEST_GAP);
            }
            if gap > 0 && at + gap < period {
                firsts.set(at + gap, false);
            }
        }
        Some(firsts)
    }

    /// The pages that [`new_lap`](Self::new_lap) has just marked, and the time until each is due.
    pub fn lap(&self, firsts: &BitVec) -> impl Iterator<Item = (Page, u32)> {
        let requests = self.order.upcoming().map(Page).zip(1..).zip(firsts);
        requests.filter(|(_, first)| **first).map(|(request, _)| request)
    }

    pub fn forget(&mut self, page: Page) {
        *grown(&mut self.records, page.index()) = Record::default();
    }

    pub fn request(&mut self, page: Page) -> Seen {
        let brief = self.brief;
        self.now = self.now.wrapping_add(1);
        let foreseen = self.order.observe(page.0) == Some(true);
        self.streak = if foreseen { self.streak.saturating_add(1) } else { 0 };
        if let Some(here) = self.order.place(1) {
            *grown(&mut self.gaps, here) = 0;
        }

        let record = grown(&mut self.records, page.index());
        let before = *record;
        let gap = (before.last != 0).then(|| self.now.wrapping_sub(before.last).min(LONGEST_GAP));
        *record = Record { last: self.now, next: 0 };
        let Some(gap) = gap else { return Seen { gap: None, foretold: None, next: None } };

        let foretold = before.prediction();
        match foretold {
            _ if gap < brief => {}
            Some(foretold) => self.judge(gap.abs_diff(foretold) <= gap / 16),
            None if foreseen => self.judge(true),
            None => {}
        }
        if let Some(place) = self.order.place(gap as usize + 1) {
            self.gaps[place] = gap;
        }
        let repeated = (self.order.period().filter(|&period| period > gap as usize))
            .and_then(|period| self.order.place(period + 1))
            .map(|place| self.gaps[place])
            .filter(|&gap| gap > 0);
        let telling = gap >= brief
            || self.bursts_go_on && (before.next == BURST || (1..brief).contains(&before.next));
        let next = repeated.or(telling.then_some(gap));
        self.records[page.index()].next = next.unwrap_or(BURST);
        Seen { gap: Some(gap), foretold, next }
    }
}
