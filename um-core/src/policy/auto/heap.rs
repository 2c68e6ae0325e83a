//! A heap of pages by key, with removal of any page and a search that skips rejected ones.
//!
//! Keys compare on a circle, so clock values stay in order when the clock wraps. Keys more than
//! 2^31 apart compare wrongly, which costs a poor choice and nothing else.

use std::collections::BinaryHeap;

use crate::policy::Page;
use crate::policy::list::grown;

const ARITY: usize = 4;
/// Spare entries that a heap of any size may keep. A large one stays close to its length.
const SLACK: usize = 1024;

/// The greatest key is on top.
#[derive(Default)]
pub(super) struct Heap {
    entries: Vec<(u32, Page)>,
    /// For each page, its place in `entries` plus one, or 0.
    places: Vec<u32>,
}

fn above(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).cast_signed() > 0
}

impl Heap {
    /// Adds the page or changes its key.
    pub fn set(&mut self, page: Page, key: u32) {
        let place = match *grown(&mut self.places, page.index()) {
            0 => {
                if self.entries.len() == self.entries.capacity() {
                    self.entries.reserve_exact(self.entries.len() / 32 + SLACK);
                }
                self.entries.push((key, page));
                self.entries.len()
            }
            place => place as usize,
        };
        self.settle(place - 1, (key, page));
    }

    /// Takes the page out, if it is in.
    pub fn remove(&mut self, page: Page) {
        let place = self.places.get_mut(page.index()).map_or(0, std::mem::take) as usize;
        if place != 0
            && let Some(last) = self.entries.pop()
            && place <= self.entries.len()
        {
            self.settle(place - 1, last);
        }
        if self.entries.capacity() > 2 * (self.entries.len() + SLACK) {
            self.entries.shrink_to_fit();
        }
    }

    /// The accepted page with the greatest key, looking no lower than the first key that is not
    /// `within` bounds.
    pub fn best(
        &self,
        within: impl Fn(u32) -> bool,
        accept: impl Fn(Page) -> bool,
    ) -> Option<(u32, Page)> {
        let top = self.entries.first()?.0;
        let mut frontier = BinaryHeap::new();
        let mut at = 0;
        loop {
            let (key, page) = self.entries[at];
            if !within(key) {
                return None;
            }
            if accept(page) {
                return Some((key, page));
            }
            let below_top = |child: usize| self.entries[child].0.wrapping_sub(top).cast_signed();
            frontier.extend(self.children(at).map(|child| (below_top(child), child)));
            at = frontier.pop()?.1;
        }
    }

    fn children(&self, at: usize) -> std::ops::Range<usize> {
        at * ARITY + 1..(at * ARITY + ARITY + 1).min(self.entries.len())
    }

    /// Puts `entry` where it belongs, starting from the vacant place `at`.
    fn settle(&mut self, mut at: usize, entry: (u32, Page)) {
        let start = at;
        while at > 0 && above(entry.0, self.entries[(at - 1) / ARITY].0) {
            self.put(at, self.entries[(at - 1) / ARITY]);
            at = (at - 1) / ARITY;
        }
        while at >= start {
            let (mut next, mut key) = (at, entry.0);
            for child in self.children(at) {
                if above(self.entries[child].0, key) {
                    (next, key) = (child, self.entries[child].0);
                }
            }
            if next == at {
                break;
            }
            self.put(at, self.entries[next]);
            at = next;
        }
        self.put(at, entry);
    }

    fn put(&mut self, at: usize, entry: (u32, Page)) {
        self.entries[at] = entry;
        self.places[entry.1.index()] = at as u32 + 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn finds_the_greatest_accepted_key_across_a_wrap(
            changes in prop::collection::vec((0..60_u32, prop::option::of(0..1000_u32)), 0..200),
        ) {
            let stored = |key: u32| key.wrapping_sub(500);
            let (mut heap, mut keys) = (Heap::default(), BTreeMap::new());
            for (page, key) in changes {
                match key {
                    Some(key) => heap.set(Page(page), stored(key)),
                    None => heap.remove(Page(page)),
                }
                keys.insert(page, key);
                let greatest = keys.iter().filter(|(page, _)| *page % 3 == 0).filter_map(|e| *e.1).max();
                let found = heap.best(|_| true, |page| page.0 % 3 == 0);
                prop_assert_eq!(found.map(|(key, _)| key), greatest.map(stored));
            }
        }
    }
}
