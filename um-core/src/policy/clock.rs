//! CLOCK: a queue in which a page that was hit gets a second round. The bit is clear on insertion.

use super::marks::Marks;
use super::queues::{NONE, Queues};
use super::{Page, Policy};

const RING: u8 = 1;

#[derive(Default)]
pub(super) struct Clock {
    queues: Queues,
    marks: Marks<1>,
}

impl Policy for Clock {
    #[inline]
    fn hit(&mut self, page: Page) {
        self.marks.hit(page);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        self.marks.insert(page);
        self.queues.put(page, RING);
    }

    fn prefetched(&mut self, page: Page) {
        self.insert(page);
        self.marks.prefetched(page);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        // The first round clears every bit, so the second finds any evictable page.
        for _ in 0..2 * self.queues.len(RING) {
            let page = self.queues.oldest(RING)?;
            self.marks.warm(self.queues.upcoming(RING));
            if !self.marks.spend(page) && evictable(page) {
                return Some(page);
            }
            self.queues.put(page, RING);
        }
        None
    }

    #[inline]
    fn warm(&self, pages: &[Page]) {
        self.queues.warm(pages);
        self.marks.warm(pages);
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        self.queues.put(page, NONE);
    }
}
