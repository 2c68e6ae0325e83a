//! First in, first out.

use super::queues::{NONE, Queues};
use super::{Page, Policy};

const RESIDENT: u8 = 1;

#[derive(Default)]
pub(super) struct Fifo(Queues);

impl Policy for Fifo {
    #[inline]
    fn insert(&mut self, page: Page) {
        self.0.put(page, RESIDENT);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.oldest_where(RESIDENT, evictable)
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        self.0.put(page, NONE);
    }

    #[inline]
    fn warm(&self, pages: &[Page]) {
        self.0.warm(pages);
    }
}
