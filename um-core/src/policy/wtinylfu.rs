//! W-TinyLFU: new pages pass through a small LRU window. The one that leaves it enters the main
//! part only if it has been requested more often than the page that it would push out. That part is
//! a segmented LRU, in which a hit moves a page from probation to protection.
//!
//! Counts stop at 15, and all are halved after each sample of requests. Pages are numbered densely,
//! so the counts are exact, where the published design estimates them with a sketch.

use super::list::{List, Nodes};
use super::parameters::{Parameters, Share};
use super::{Page, Policy, Setting};
use crate::Result;

const WINDOW: usize = 0;
const PROBATION: usize = 1;
const PROTECTED: usize = 2;
const MOST_COUNT: u8 = 15;

#[derive(Clone, Copy, Default)]
struct Entry {
    /// The value of `halvings` when `count` was last set. A halving thus touches no page.
    halvings: u16,
    count: u8,
    /// Its list, with [`Entry::UNUSED`] added until a prefetched page is requested.
    list: u8,
}

impl Entry {
    const UNUSED: u8 = 4;

    fn list(self) -> usize {
        usize::from(self.list & !Self::UNUSED)
    }
}

pub(super) struct WTinyLfu {
    nodes: Nodes<Entry>,
    lists: [List; 3],
    window: Share,
    protected: Share,
    sample: Share,
    window_size: usize,
    protected_size: usize,
    sample_size: usize,
    /// Requests that raised a count, halved with the counts.
    counted: usize,
    halvings: u16,
}

impl Default for WTinyLfu {
    fn default() -> Self {
        Self {
            nodes: Nodes::default(),
            lists: Default::default(),
            window: Share::percent(1),
            protected: Share::percent(80),
            sample: Share::percent(1000),
            window_size: 1,
            protected_size: 0,
            sample_size: 1,
            counted: 0,
            halvings: 0,
        }
    }
}

impl WTinyLfu {
    pub fn new(parameters: &mut Parameters<'_>) -> Result<Self> {
        let usual = Self::default();
        Ok(Self {
            window: parameters.share("window", 1.0)?.unwrap_or(usual.window),
            protected: parameters.share("protected", 1.0)?.unwrap_or(usual.protected),
            sample: parameters.share("sample", 1000.0)?.unwrap_or(usual.sample),
            ..usual
        })
    }

    #[inline]
    fn count(&self, page: Page) -> u8 {
        let entry = self.nodes[page];
        entry.count >> self.halvings.wrapping_sub(entry.halvings).min(7)
    }

    #[inline]
    fn count_request(&mut self, page: Page) {
        let (count, halvings) = (self.count(page), self.halvings);
        if count < MOST_COUNT {
            self.nodes[page] = Entry { halvings, count: count + 1, ..self.nodes[page] };
            self.counted += 1;
            if self.counted >= self.sample_size {
                (self.counted, self.halvings) = (self.counted / 2, halvings.wrapping_add(1));
            }
        }
    }

    #[inline]
    fn enter(&mut self, page: Page, list: usize) {
        self.lists[list].push(&mut self.nodes, page);
        self.nodes[page].list = list as u8;
    }

    /// Puts the oldest pages of a list on probation, until it has `size` pages.
    #[inline]
    fn overflow(&mut self, list: usize, size: usize) {
        while self.lists[list].len() > size
            && let Some(page) = self.lists[list].oldest()
        {
            let unused = self.nodes[page].list & Entry::UNUSED;
            self.lists[list].unlink(&mut self.nodes, page);
            self.enter(page, PROBATION);
            self.nodes[page].list |= unused;
        }
    }
}

impl Policy for WTinyLfu {
    fn configure(&mut self, setting: Setting) {
        // Pages in flight are protected. Without room for them, each would be admitted unchecked.
        self.window_size = self.window.of(setting.capacity).max(1).saturating_add(setting.depth);
        self.protected_size = self.protected.of(setting.capacity.saturating_sub(self.window_size));
        self.sample_size = self.sample.of(setting.capacity).max(1);
    }

    #[inline]
    fn hit(&mut self, page: Page) {
        self.count_request(page);
        let entry = self.nodes[page];
        let promoted = usize::from(entry.list) == PROBATION;
        self.remove(page);
        self.enter(page, if promoted { PROTECTED } else { entry.list() });
        self.overflow(PROTECTED, self.protected_size);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        self.enter(page, WINDOW);
        self.count_request(page);
        self.overflow(WINDOW, self.window_size);
    }

    fn prefetched(&mut self, page: Page) {
        self.enter(page, WINDOW);
        self.nodes[page].list |= Entry::UNUSED;
        self.overflow(WINDOW, self.window_size);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let oldest = |list: usize| self.lists[list].oldest_where(&self.nodes, evictable);
        let Some(incumbent) = oldest(PROBATION).or_else(|| oldest(PROTECTED)) else {
            return oldest(WINDOW);
        };
        let leaving = (self.lists[WINDOW].len() >= self.window_size).then(|| oldest(WINDOW));
        let refused = leaving.flatten().filter(|&page| self.count(page) <= self.count(incumbent));
        Some(refused.unwrap_or(incumbent))
    }

    fn warm(&self, pages: &[Page]) {
        self.nodes.warm(pages);
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        self.lists[self.nodes[page].list()].unlink(&mut self.nodes, page);
    }

    fn forget(&mut self, page: Page) {
        *self.nodes.entry(page) = Entry::default();
    }
}
