//! Belady's optimal policy: evict the page whose next request is furthest away.
//!
//! Each request's position in the trace is unique, so the resident pages are a set of positions,
//! and the victim is its largest member.

mod oracle;

use std::sync::Arc;

use um_core::cache::warm;
use um_core::policy::{Page, Policy};
use um_core::{Error, Result};

pub(crate) use oracle::{Foresight, Oracle};

/// The whole order of requests. Position `requests + page` stands for "never again", and
/// `requests + distinct + page` for "not before it is deleted".
pub(crate) struct Future {
    /// The page at each position.
    pages: Vec<u32>,
    /// For each position, that of the same page's next request.
    next: Vec<u32>,
    /// The position of each page's first request.
    first: Vec<u32>,
}

impl Future {
    /// Leaves room in 32 bits for each page's "never".
    pub const MAX_REQUESTS: u64 = 1 << 31;

    pub fn check_length(requests: u64, limit: u64) -> Result<()> {
        if requests > limit {
            return Err(Error::invalid(format!(
                "belady holds the whole trace in memory and takes at most {limit} requests here; \
                 leave it and --report out, pass a larger --page-size, or replay a part of the trace"
            )));
        }
        Ok(())
    }

    /// Every page in `pages` is below `distinct`.
    pub fn new(pages: Vec<u32>, distinct: usize) -> Self {
        let mut first: Vec<u32> = (pages.len()..pages.len() + distinct).map(|n| n as u32).collect();
        let mut next = vec![0; pages.len()];
        for (position, (page, next)) in pages.iter().zip(&mut next).enumerate().rev() {
            *next = std::mem::replace(&mut first[*page as usize], position as u32);
        }
        Self { pages, next, first }
    }

    /// Takes pages with the positions before which they are deleted, in order. Keeping a page after
    /// its last request before that gains nothing.
    pub fn delete(&mut self, deletes: &[(usize, usize)]) {
        let mut last = vec![0; if deletes.is_empty() { 0 } else { self.first.len() }];
        let mut seen = 0;
        for &(page, position) in deletes {
            (seen..position).for_each(|at| last[self.pages[at] as usize] = at as u32);
            seen = position;
            self.next[last[page] as usize] = self.deleted(page) as u32;
        }
    }

    fn deleted(&self, page: usize) -> usize {
        self.pages.len() + self.first.len() + page
    }

    /// Moves a page's position on to its next request.
    fn advance(&self, due: &mut u32) {
        *due = self.next.get(*due as usize).copied().unwrap_or(*due);
    }

    fn page_at(&self, position: usize) -> Page {
        let never = || ((position - self.pages.len()) % self.first.len()) as u32;
        Page::new(self.pages.get(position).copied().unwrap_or_else(never))
    }
}

/// The policy for plain demand replay, where each request of the future is one hit or miss, and
/// only victims and deleted pages leave.
pub(crate) struct Belady {
    future: Arc<Future>,
    /// How many requests have come.
    now: usize,
    /// The position of each resident page's next request. Past ones stay: they are never largest.
    resident: Positions,
    /// Some positions that were added lately, with their pages. Most victims are among them, which
    /// spares a look far ahead in the trace.
    recent: Vec<(usize, Page)>,
    /// The position of the page named as the victim, until it leaves.
    named: Option<usize>,
}

const RECENT: usize = 1 << 12;
/// How many requests before its turn a position's word is fetched.
const NOTICE: usize = 16;

impl Belady {
    pub fn new(future: Arc<Future>) -> Self {
        let resident = Positions::new(future.deleted(future.first.len()));
        let recent = vec![(usize::MAX, Page::new(0)); RECENT];
        Self { future, now: 0, resident, recent, named: None }
    }

    /// Adds the position of the next request for the page now requested, and returns it.
    fn step(&mut self) -> usize {
        if let Some(&later) = self.future.next.get(self.now + NOTICE) {
            warm(&self.resident.levels[0], later as usize / 64);
        }
        let due = self.future.next[self.now] as usize;
        self.now += 1;
        self.resident.insert(due);
        due
    }
}

impl Policy for Belady {
    fn hit(&mut self, _page: Page) {
        self.step();
    }

    fn insert(&mut self, page: Page) {
        let due = self.step();
        self.recent[due % RECENT] = (due, page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let mut position = self.resident.last();
        while let Some(at) = position.filter(|at| *at >= self.now) {
            let (known, page) = self.recent[at % RECENT];
            let page = if known == at { page } else { self.future.page_at(at) };
            if evictable(page) {
                self.named = Some(at);
                return Some(page);
            }
            position = self.resident.before(at);
        }
        None
    }

    fn remove(&mut self, page: Page) {
        self.resident.remove(self.named.take().unwrap_or(self.future.deleted(page.index())));
    }
}

/// A set of numbers as a tree of bit words: a bit above says that a word below is not zero.
struct Positions {
    /// The leaves first; the last level is one word.
    levels: Vec<Vec<u64>>,
}

impl Positions {
    fn new(limit: usize) -> Self {
        let above = |words: &usize| (*words > 1).then(|| words.div_ceil(64));
        let sizes = std::iter::successors(Some(limit.div_ceil(64).max(1)), above);
        Self { levels: sizes.map(|words| vec![0; words]).collect() }
    }

    fn insert(&mut self, mut at: usize) {
        for level in &mut self.levels {
            level[at / 64] |= 1 << (at % 64);
            at /= 64;
        }
    }

    fn remove(&mut self, mut at: usize) {
        let mut emptied = 1;
        for level in &mut self.levels {
            level[at / 64] &= !(emptied << (at % 64));
            emptied = u64::from(level[at / 64] == 0);
            at /= 64;
        }
    }

    fn last(&self) -> Option<usize> {
        self.descend(self.levels.len(), 0)
    }

    /// The largest member under bit `at` of the level above the lowest `levels`.
    fn descend(&self, levels: usize, at: usize) -> Option<usize> {
        let mut below = self.levels[..levels].iter().rev();
        below.try_fold(at, |at, level| Some(at * 64 + level[at].checked_ilog2()? as usize))
    }

    /// The largest member below `at`.
    fn before(&self, mut at: usize) -> Option<usize> {
        for (height, level) in self.levels.iter().enumerate() {
            let lower = level[at / 64] & ((1 << (at % 64)) - 1);
            if let Some(bit) = lower.checked_ilog2() {
                return self.descend(height, at / 64 * 64 + bit as usize);
            }
            at /= 64;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_come_out_largest_first_across_levels() {
        let members = [300_000, 262_144, 4096, 4095, 64, 63, 0];
        let mut set = Positions::new(300_001);
        for at in members.into_iter().chain([5000, 299_999]) {
            set.insert(at);
        }
        set.remove(5000);
        set.remove(299_999);
        assert!(std::iter::successors(set.last(), |at| set.before(*at)).eq(members));
    }

    #[test]
    fn a_page_that_cannot_leave_is_passed_over() {
        let mut belady = Belady::new(Arc::new(Future::new(vec![0, 1, 2, 1, 0], 3)));
        for page in (0..3).map(Page::new) {
            belady.miss(page);
            belady.insert(page);
        }
        assert_eq!(belady.victim(&|_| true), Some(Page::new(2)));
        assert_eq!(belady.victim(&|page| page.index() != 2), Some(Page::new(0)));
        assert_eq!(belady.victim(&|_| false), None);
    }
}
