//! Seeded random numbers, and a policy and prefetcher that do their worst with them.

use um::policy::{Page, Policy};
use um::prefetch::{Lookahead, Prefetcher};

/// SplitMix64, which gives the same numbers in every release of every crate.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }
}

/// Names pinned, absent and unknown pages, prefers the page just used, and now and then panics.
pub struct Hostile {
    random: Random,
    last: u64,
    /// One call in this many panics; 0 for none.
    panics: usize,
}

impl Hostile {
    pub fn new(seed: u64, panics: usize) -> Self {
        Self { random: Random(seed), last: 0, panics }
    }

    fn note(&mut self, page: u64) {
        self.last = page;
        if self.panics > 0 && self.random.one_in(self.panics) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("hostile"));
        }
    }
}

impl Policy for Hostile {
    fn hit(&mut self, page: Page) {
        self.note(page.index() as u64);
    }

    fn insert(&mut self, page: Page) {
        self.hit(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.note(self.last);
        let any = Page::new(*self.random.pick(&[0, 1, 7, 20, 255]));
        match self.random.below(6) {
            0 => None,
            1 => Some(Page::new(self.random.next() as u32)).inspect(|page| _ = evictable(*page)),
            2 => (0..256).map(Page::new).find(|page| !evictable(*page)),
            3 => Some(any),
            _ => Some(Page::new(self.last as u32)),
        }
    }

    fn remove(&mut self, _page: Page) {
        self.note(self.last);
    }
}

impl Prefetcher for Hostile {
    fn observe(&mut self, page: u64, _missed: bool) {
        self.note(page);
    }

    fn predict(&mut self, ahead: &mut dyn Lookahead) {
        // It goes on when told to stop.
        for _ in 0..self.random.below(6) {
            let near = (self.last + self.random.below(48) as u64).wrapping_sub(24);
            let page = if self.random.one_in(8) { self.random.next() } else { near };
            ahead.is_resident(page);
            ahead.expect(page);
            self.note(self.last);
        }
    }

    fn reach(&self) -> usize {
        if self.last.is_multiple_of(2) { usize::MAX } else { 0 }
    }
}
