//! S3-FIFO: new pages wait in a small queue (10%), and two hits there promote them to the main
//! one, a CLOCK with counts up to 3. A page that returns while its ghost lasts (90%) goes straight
//! to the main queue. Until the first eviction, the small queue overflows into the main one.

use super::marks::Marks;
use super::parameters::{Parameters, Share};
use super::queues::{NONE, Queues};
use super::{Page, Policy, Setting};
use crate::Result;

const SMALL: u8 = 1;
const MAIN: u8 = 2;
const GHOST: u8 = 3;
const MOST_HITS: i8 = 3;

pub(super) struct S3Fifo {
    queues: Queues,
    marks: Marks<MOST_HITS>,
    small: Share,
    /// Without it there are as many ghosts as the main queue has room for pages.
    ghost: Option<Share>,
    promoting_hits: i8,
    small_size: usize,
    main_size: usize,
    ghost_size: usize,
    has_evicted: bool,
}

impl Default for S3Fifo {
    fn default() -> Self {
        Self {
            queues: Queues::default(),
            marks: Marks::default(),
            small: Share::percent(10),
            ghost: None,
            promoting_hits: 2,
            small_size: 0,
            main_size: 0,
            ghost_size: 0,
            has_evicted: false,
        }
    }
}

impl S3Fifo {
    pub fn new(parameters: &mut Parameters<'_>) -> Result<Self> {
        let usual = Self::default();
        Ok(Self {
            small: parameters.share("small", 1.0)?.unwrap_or(usual.small),
            ghost: parameters.share("ghost", 100.0)?,
            promoting_hits: parameters
                .number("hits", 1..=MOST_HITS)?
                .unwrap_or(usual.promoting_hits),
            ..usual
        })
    }

    /// Promotes pages from the old end of the small queue up to the first that has not earned it.
    fn small_victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        for _ in 0..self.queues.len(SMALL) {
            let page = self.queues.oldest(SMALL)?;
            self.marks.warm(self.queues.upcoming(SMALL));
            if self.marks.count(page) >= self.promoting_hits {
                self.marks.insert(page);
                self.queues.put(page, MAIN);
            } else if evictable(page) {
                return Some(page);
            } else {
                self.queues.put(page, SMALL);
            }
        }
        None
    }

    fn main_victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        for _ in 0..(MOST_HITS as usize + 1) * self.queues.len(MAIN) {
            let page = self.queues.oldest(MAIN)?;
            self.marks.warm(self.queues.upcoming(MAIN));
            if !self.marks.spend(page) && evictable(page) {
                return Some(page);
            }
            self.queues.put(page, MAIN);
        }
        None
    }
}

impl Policy for S3Fifo {
    fn configure(&mut self, setting: Setting) {
        self.small_size = self.small.of(setting.capacity).max(1);
        self.main_size = setting.capacity.saturating_sub(self.small_size);
        self.ghost_size = self.ghost.map_or(self.main_size, |ghost| ghost.of(setting.capacity));
    }

    #[inline]
    fn hit(&mut self, page: Page) {
        self.marks.hit(page);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        let overflows = !self.has_evicted && self.queues.len(SMALL) >= self.small_size;
        let queue = if self.queues.of(page) == GHOST || overflows { MAIN } else { SMALL };
        self.queues.put(page, queue);
        self.queues.trim(GHOST, self.ghost_size);
        self.marks.insert(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.insert(page);
        self.marks.prefetched(page);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.has_evicted = true;
        if self.queues.len(MAIN) > self.main_size
            && let Some(page) = self.main_victim(evictable)
        {
            return Some(page);
        }
        self.small_victim(evictable).or_else(|| self.main_victim(evictable))
    }

    #[inline]
    fn warm(&self, pages: &[Page]) {
        self.queues.warm(pages);
        self.marks.warm(pages);
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        let queue = if self.queues.of(page) == SMALL { GHOST } else { NONE };
        self.queues.put(page, queue);
    }

    fn forget(&mut self, page: Page) {
        self.queues.put(page, NONE);
    }
}
