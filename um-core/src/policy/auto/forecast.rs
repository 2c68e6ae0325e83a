//! Belady's rule on predicted times: evict an overdue page, or else the one needed latest.
//!
//! At a pipeline depth above 0 it spreads its misses instead of leaving them adjacent: pages that
//! the [`Pacer`] picks go first, and pages with no prediction go by a low-discrepancy rank, so that
//! even the first pass of a sweep, whose length is unknown, leaves an even set behind.

use super::heap::Heap;
use super::history::{History, Rhythm};
use super::pacer::Pacer;
use crate::policy::list::{List, Nodes};
use crate::policy::{Page, Policy, Setting};

/// 2^32 over the golden ratio: its multiples fall evenly on the circle, however many are taken.
pub(super) const GOLDEN: u32 = 0x9E37_79B9;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Absent,
    /// Prefetched, and not yet requested: on `early`.
    Early,
    /// Without a prediction: on `unknown` and in `ranks`.
    Unknown,
    /// In `latest` and `deadlines`.
    Due,
    /// Due, and on `picked` too.
    Picked,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    state: State,
    /// Whether it was loaded for its current burst of uses.
    streams: bool,
    /// The forecast's `company` at its first request, until its second.
    origin: u8,
    rank: u16,
}

#[derive(Default)]
pub(super) struct Forecast {
    history: History,
    pacer: Pacer,
    nodes: Nodes<Entry>,
    early: List,
    unknown: List,
    picked: List,
    ranks: Heap,
    latest: Heap,
    /// Keyed by the complement of the time when a page becomes overdue, so the first is on top.
    deadlines: Heap,
    /// The longest gap that pages without a prediction have lately turned out to have, and when.
    usual: (u32, u32),
    /// How late pages have lately been, and when that was seen. The whole program is that late.
    delay: (u32, u32),
    /// Two bits: whether each of the last two requests was for a page seen before.
    company: u8,
    /// By `company`: whether new pages that came in it were lately used only once, like outputs.
    one_off: [bool; 4],
    capacity: usize,
    last_rank: u32,
    /// Gaps shorter than this are within one burst of uses.
    brief: u32,
    spread: bool,
}

impl Forecast {
    /// A forecast that sees one page in `2^thinning`.
    pub fn sampled(thinning: u32) -> Self {
        Self { history: History::sampled(thinning), ..Self::default() }
    }

    pub fn rhythm(&self) -> Rhythm {
        self.history.rhythm()
    }

    /// Names a victim, for evenly spread misses or for the fewest.
    pub fn choose(&self, spread: bool, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        // A prefetched page that the engine no longer protects was a wrong guess.
        let wasted = || self.early.oldest_where(&self.nodes, evictable);
        let picked = || self.picked.newest_where(&self.nodes, evictable);
        let at_rest = |page| !self.history.is_in_burst(page, self.brief) && evictable(page);
        self.overdue(spread, evictable)
            .or_else(wasted)
            .or_else(|| spread.then(picked)?)
            .or_else(|| self.spread.then(|| self.needed_latest(spread, &at_rest))?)
            .or_else(|| self.needed_latest(spread, evictable))
    }

    fn request(&mut self, page: Page) {
        let Entry { state, mut streams, mut rank, origin } = *self.nodes.entry(page);
        let loaded = matches!(state, State::Absent | State::Early);
        let seen = self.history.request(page, self.brief, !self.spread);
        let now = self.history.now();
        self.unlist(page);

        if seen.gap.is_none() {
            self.pacer.new_page();
        }
        if seen.gap.is_none_or(|gap| gap >= self.brief) {
            streams = loaded;
            self.last_rank = self.last_rank.wrapping_add(GOLDEN);
            rank = (self.last_rank >> 16) as u16;
        }
        if let Some(gap) = seen.gap.filter(|&gap| gap >= self.brief) {
            self.pacer.arrive(now, gap, loaded);
            let (usual, since) = self.usual;
            if seen.foretold.is_none() && (gap >= usual || now.wrapping_sub(since) > usual) {
                self.usual = (gap, now);
            }
        }

        if let (Some(gap), Some(foretold)) = (seen.gap, seen.foretold) {
            let late = gap.saturating_sub(foretold);
            if late <= foretold
                && (late >= self.delay.0 || now.wrapping_sub(self.delay.1) > 2 * self.brief)
            {
                self.delay = (late, now);
            }
        }

        self.one_off[usize::from(origin)] = false;
        let origin = if seen.gap.is_none() { self.company } else { 0 };
        self.company = (self.company << 1 | u8::from(seen.gap.is_some())) & 3;
        let one_off = origin != 0 && self.one_off[usize::from(origin)];
        let state = match seen.next.or(one_off.then_some(0)) {
            Some(gap) => {
                self.schedule(page, gap);
                if gap >= self.brief && self.pacer.pick(gap, streams) {
                    self.picked.push(&mut self.nodes, page);
                    State::Picked
                } else {
                    State::Due
                }
            }
            None => {
                self.latest.remove(page);
                self.deadlines.remove(page);
                self.unknown.push(&mut self.nodes, page);
                self.ranks.set(page, rank.into());
                State::Unknown
            }
        };
        self.nodes[page] = Entry { state, streams, origin, rank };

        for (page, wait) in self.history.new_lap() {
            if self.nodes[page].state == State::Unknown {
                self.unlist(page);
                self.nodes[page].state = State::Due;
            }
            if matches!(self.nodes[page].state, State::Due | State::Picked) {
                self.schedule(page, wait);
            }
        }
    }

    fn schedule(&mut self, page: Page, wait: u32) {
        let due = self.history.now().wrapping_add(wait);
        self.latest.set(page, due);
        self.deadlines.set(page, !due.wrapping_add(wait / 32));
    }

    fn unlist(&mut self, page: Page) {
        match self.nodes[page].state {
            State::Absent | State::Due => {}
            State::Early => self.early.unlink(&mut self.nodes, page),
            State::Picked => self.picked.unlink(&mut self.nodes, page),
            State::Unknown => {
                self.unknown.unlink(&mut self.nodes, page);
                self.ranks.remove(page);
            }
        }
    }

    /// A page that should have been requested by now.
    fn overdue(&self, spread: bool, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let now = self.history.now();
        let passed = |key: u32| now.wrapping_sub(!key).cast_signed() >= self.delay.0.cast_signed();
        let (usual, since) = self.usual;
        // While a sweep's first pass lasts, its pages are old but nothing has overtaken them.
        let overtaken = if spread { now.wrapping_sub(since) } else { 0 };
        let patience = (usual + usual / 8).max(overtaken);
        self.deadlines.best(passed, evictable).map(|(_, page)| page).or_else(|| {
            (self.unknown.oldest_first(&self.nodes))
                .take_while(|&page| self.history.age(page) > patience)
                .find(|&page| evictable(page))
        })
    }

    fn needed_latest(&self, spread: bool, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let known = self.latest.best(|_| true, evictable);
        let Some(unknown) = self.unknown.newest_where(&self.nodes, evictable) else {
            return known.map(|(_, page)| page);
        };
        let (usual, since) = self.usual;
        let (now, age) = (self.history.now(), self.history.age(unknown));
        let first_pass = spread && age < now.wrapping_sub(since);
        let wait = |due: u32| i64::from(due.wrapping_sub(now).cast_signed());
        match known {
            Some((due, page))
                if !first_pass && wait(due) > i64::from(usual - usual / 8) - i64::from(age) =>
            {
                Some(page)
            }
            _ if spread => self.ranks.best(|_| true, evictable).map(|(_, page)| page),
            _ => Some(unknown),
        }
    }
}

impl Policy for Forecast {
    fn configure(&mut self, setting: Setting) {
        self.brief = (setting.capacity / 4).clamp(3, 40) as u32;
        self.capacity = setting.capacity;
        self.spread = setting.depth > 0;
    }

    fn hit(&mut self, page: Page) {
        self.request(page);
    }

    fn insert(&mut self, page: Page) {
        self.request(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.early.push(&mut self.nodes, page);
        self.nodes[page].state = State::Early;
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.choose(self.spread, evictable)
    }

    fn remove(&mut self, page: Page) {
        let Entry { state, origin, .. } = self.nodes[page];
        if state == State::Unknown {
            self.pacer.new_page_left();
        }
        if state == State::Unknown
            && (self.capacity..self.history.age(page) as usize).contains(&(self.usual.0 as usize))
        {
            self.one_off[usize::from(origin)] = true;
        }
        self.unlist(page);
        self.latest.remove(page);
        self.deadlines.remove(page);
        self.nodes[page].state = State::Absent;
    }

    fn forget(&mut self, page: Page) {
        self.history.forget(page);
    }
}
