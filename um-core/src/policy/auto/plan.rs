//! Belady's rule on predicted times: evict an overdue page, or else the one needed latest.
//!
//! It can also spread its misses instead of leaving them adjacent. Pages that the [`Pacer`] picks
//! then go first, and pages with no prediction go by a low-discrepancy rank, so that even the first
//! pass of a sweep, whose length is unknown, leaves an even set behind.

use super::GOLDEN;
use super::heap::Heap;
use super::history::{History, Seen};
use super::pacer::Pacer;
use crate::policy::Page;
use crate::policy::list::{List, Nodes};

type Filter<'a> = &'a dyn Fn(Page) -> bool;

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
    /// The plan's `company` at its first request, until its second.
    origin: u8,
}

/// The greatest of the values seen lately.
#[derive(Clone, Copy, Default)]
struct Peak {
    value: u32,
    seen_at: u32,
}

impl Peak {
    fn age(self, now: u32) -> u32 {
        now.wrapping_sub(self.seen_at)
    }

    /// A smaller value takes over once the peak is older than `hold`.
    fn see(&mut self, value: u32, now: u32, hold: u32) {
        if value >= self.value || self.age(now) > hold {
            *self = Self { value, seen_at: now };
        }
    }
}

#[derive(Default)]
pub(super) struct Plan {
    pacer: Pacer,
    nodes: Nodes<Entry>,
    early: List,
    unknown: List,
    picked: List,
    ranks: Heap,
    latest: Heap,
    /// Keyed by the complement of the time when a page becomes overdue, so the first is on top.
    deadlines: Heap,
    last_rank: u32,
    /// The gap that pages without a prediction have turned out to have.
    usual: Peak,
    /// How late pages have been. The whole program is that late, so it makes no page overdue.
    delay: Peak,
    /// Two bits: whether each of the last two requests was for a page seen before.
    company: u8,
    /// By `company`: whether new pages that came in it were lately used only once, like outputs.
    one_off: [bool; 4],
}

impl Plan {
    pub fn rebuilt(history: &History, pages: impl Iterator<Item = Page>) -> Self {
        let mut plan = Self::default();
        for page in pages {
            match history.due(page) {
                Some(due) => {
                    plan.nodes.entry(page).state = State::Due;
                    plan.schedule(page, due, 0);
                }
                None if history.knows(page) => plan.enter_unknown(page),
                None => plan.prefetched(page),
            }
        }
        plan
    }

    pub fn prefetched(&mut self, page: Page) {
        self.early.push(&mut self.nodes, page);
        self.nodes[page].state = State::Early;
    }

    /// The page was requested, and is resident from now on.
    pub fn request(&mut self, history: &History, page: Page, seen: &Seen) {
        let before = *self.nodes.entry(page);
        let loaded = matches!(before.state, State::Absent | State::Early);
        let in_burst = seen.gap.is_some_and(|gap| gap < history.brief());
        self.learn(history, seen, loaded);

        self.one_off[usize::from(before.origin)] = false;
        let origin = if seen.gap.is_none() { self.company } else { 0 };
        self.company = (self.company << 1 | u8::from(seen.gap.is_some())) & 3;
        let one_off = origin != 0 && self.one_off[usize::from(origin)];
        let streams = if in_burst { before.streams } else { loaded };
        self.nodes[page] = Entry { streams, origin, ..before };

        match seen.next.or(one_off.then_some(0)) {
            Some(gap) => {
                self.unlist(page, State::Due);
                self.schedule(page, history.now(), gap);
                if gap >= history.brief() && self.pacer.pick(gap, streams) {
                    self.picked.push(&mut self.nodes, page);
                    self.nodes[page].state = State::Picked;
                }
            }
            // One burst draws one rank, or the ranks that count would not be consecutive.
            None if in_burst && before.state == State::Unknown => {
                self.unknown.renew(&mut self.nodes, page);
            }
            None => {
                self.unlist(page, State::Absent);
                self.enter_unknown(page);
            }
        }
    }

    fn learn(&mut self, history: &History, seen: &Seen, loaded: bool) {
        let (now, brief) = (history.now(), history.brief());
        let Some(gap) = seen.gap else { return self.pacer.new_page() };
        if gap >= brief {
            self.pacer.arrive(now, gap, loaded);
        }
        match seen.foretold {
            None if gap >= brief => self.usual.see(gap, now, self.usual.value),
            // A page that took over twice as long was mispredicted, not delayed.
            Some(foretold) if gap <= 2 * foretold => {
                self.delay.see(gap.saturating_sub(foretold), now, 2 * brief);
            }
            _ => {}
        }
    }

    /// Corrects the prediction for a page, if it is resident.
    pub fn reschedule(&mut self, history: &History, page: Page, wait: u32) {
        match self.nodes.entry(page).state {
            State::Absent | State::Early => return,
            State::Unknown => self.unlist(page, State::Due),
            State::Due | State::Picked => {}
        }
        self.schedule(page, history.now(), wait);
    }

    pub fn remove(&mut self, history: &History, page: Page, capacity: usize) {
        let Entry { state, origin, .. } = self.nodes[page];
        if state == State::Unknown {
            self.pacer.new_page_left();
            if (capacity..history.age(page) as usize).contains(&(self.usual.value as usize)) {
                self.one_off[usize::from(origin)] = true;
            }
        }
        self.unlist(page, State::Absent);
    }

    fn schedule(&mut self, page: Page, from: u32, wait: u32) {
        let due = from.wrapping_add(wait);
        self.latest.set(page, due);
        self.deadlines.set(page, !due.wrapping_add(wait / 32));
    }

    fn enter_unknown(&mut self, page: Page) {
        self.unknown.push(&mut self.nodes, page);
        self.nodes[page].state = State::Unknown;
        self.last_rank = self.last_rank.wrapping_add(GOLDEN);
        // Halved, because the heap takes keys that are over half its circle apart as reversed.
        self.ranks.set(page, self.last_rank / 2);
    }

    /// Takes the page off its list, and out of the heaps that a page in `state` is not in.
    fn unlist(&mut self, page: Page, state: State) {
        let before = std::mem::replace(&mut self.nodes[page].state, state);
        match before {
            State::Absent | State::Due => {}
            State::Early => self.early.unlink(&mut self.nodes, page),
            State::Picked => self.picked.unlink(&mut self.nodes, page),
            State::Unknown => {
                self.unknown.unlink(&mut self.nodes, page);
                self.ranks.remove(page);
            }
        }
        if matches!(before, State::Due | State::Picked) && state != State::Due {
            self.latest.remove(page);
            self.deadlines.remove(page);
        }
    }

    pub fn victim(&self, history: &History, spread: bool, evictable: Filter) -> Option<Page> {
        // A prefetched page that the engine no longer protects was a wrong guess.
        let wasted = || self.early.oldest_where(&self.nodes, evictable);
        let picked = || self.picked.newest_where(&self.nodes, evictable);
        let at_rest = |page| evictable(page) && !history.is_in_burst(page);
        self.overdue(history, spread, evictable)
            .or_else(wasted)
            .or_else(|| spread.then(picked)?)
            .or_else(|| self.needed_latest(history, spread, &at_rest))
            .or_else(|| self.needed_latest(history, spread, evictable))
    }

    /// A page that should have been requested by now.
    fn overdue(&self, history: &History, spread: bool, evictable: Filter) -> Option<Page> {
        let now = history.now();
        let passed =
            |key: u32| now.wrapping_sub(!key).cast_signed() >= self.delay.value.cast_signed();
        // While a sweep's first pass lasts, its pages are old but nothing has overtaken them.
        let overtaken = if spread { self.usual.age(now) } else { 0 };
        let patience = (self.usual.value + self.usual.value / 8).max(overtaken);
        self.deadlines.best(passed, evictable).map(|(_, page)| page).or_else(|| {
            (self.unknown.oldest_first(&self.nodes))
                .take_while(|&page| history.age(page) > patience)
                .find(|&page| evictable(page))
        })
    }

    fn needed_latest(&self, history: &History, spread: bool, evictable: Filter) -> Option<Page> {
        let known = self.latest.best(|_| true, evictable);
        let Some(unknown) = self.unknown.newest_where(&self.nodes, evictable) else {
            return known.map(|(_, page)| page);
        };
        let (now, age) = (history.now(), history.age(unknown));
        let first_pass = spread && age < self.usual.age(now);
        // In a near tie the sure prediction goes.
        let guess = i64::from(self.usual.value - self.usual.value / 8) - i64::from(age);
        let wait = |due: u32| i64::from(due.wrapping_sub(now).cast_signed());
        match known {
            Some((due, page)) if !first_pass && wait(due) > guess => Some(page),
            _ if spread => self.ranks.best(|_| true, evictable).map(|(_, page)| page),
            _ => Some(unknown),
        }
    }
}
