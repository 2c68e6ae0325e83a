//! First in, first out.

use super::queues::{NONE, Queues};
use super::{Page, Policy};

const RESIDENT: u8 = 1;

#[derive(Default)]
pub(super) struct Fifo(Queues);

impl Policy for Fifo {
    fn insert(&mut self, page: Page) {
        self.0.put(page, RESIDENT);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.oldest_where(RESIDENT, evictable)
    }

    fn remove(&mut self, page: Page) {
        self.0.put(page, NONE);
    }

    fn warm(&self, pages: &[Page]) {
        self.0.warm(pages);
    }
}
