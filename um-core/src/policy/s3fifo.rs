//! S3-FIFO: new pages wait in a small queue (10%), and two hits there promote them to the main
//! one, a CLOCK with counts up to 3. A page that returns while its ghost lasts (90%) goes straight
//! to the main queue. Until the first eviction, the small queue overflows into the main one.

use super::marks::Marks;
use super::queues::{NONE, Queues};
use super::{Page, Policy, Setting};

const SMALL: u8 = 1;
const MAIN: u8 = 2;
const GHOST: u8 = 3;
const PROMOTING_HITS: i8 = 2;
const MOST_HITS: i8 = 3;

#[derive(Default)]
pub(super) struct S3Fifo {
    queues: Queues,
    marks: Marks<MOST_HITS>,
    small_size: usize,
    main_size: usize,
    has_evicted: bool,
}

impl S3Fifo {
    /// Promotes pages from the old end of the small queue up to the first that has not earned it.
    fn small_victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        for _ in 0..self.queues.len(SMALL) {
            let page = self.queues.oldest(SMALL)?;
            self.marks.warm(self.queues.upcoming(SMALL));
            if self.marks.count(page) >= PROMOTING_HITS {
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
        self.small_size = (setting.capacity / 10).max(1);
        self.main_size = setting.capacity.saturating_sub(self.small_size);
    }

    fn hit(&mut self, page: Page) {
        self.marks.hit(page);
    }

    fn insert(&mut self, page: Page) {
        let overflows = !self.has_evicted && self.queues.len(SMALL) >= self.small_size;
        let queue = if self.queues.of(page) == GHOST || overflows { MAIN } else { SMALL };
        self.queues.put(page, queue);
        self.queues.trim(GHOST, self.main_size);
        self.marks.insert(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.insert(page);
        self.marks.prefetched(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.has_evicted = true;
        if self.queues.len(MAIN) > self.main_size
            && let Some(page) = self.main_victim(evictable)
        {
            return Some(page);
        }
        self.small_victim(evictable).or_else(|| self.main_victim(evictable))
    }

    fn warm(&self, pages: &[Page]) {
        self.queues.warm(pages);
        self.marks.warm(pages);
    }

    fn remove(&mut self, page: Page) {
        let queue = if self.queues.of(page) == SMALL { GHOST } else { NONE };
        self.queues.put(page, queue);
    }

    fn forget(&mut self, page: Page) {
        self.queues.put(page, NONE);
    }
}
