//! SIEVE: a hand goes from the oldest page to the newest, and
//! evicts the first that was not hit since it last passed. Survivors keep their places.

use super::fifo::Fifo;
use super::marks::Marks;
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Sieve {
    order: Fifo,
    marks: Marks<1>,
    /// The next page to look at; `None` for the oldest.
    hand: Option<Page>,
}

impl Policy for Sieve {
    fn hit(&mut self, page: Page) {
        self.marks.hit(page);
    }

    fn insert(&mut self, page: Page) {
        self.order.insert(page);
        self.marks.insert(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.insert(page);
        self.marks.prefetched(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        for _ in 0..2 * self.order.queue.len() {
            let page = self.hand.or(self.order.queue.oldest())?;
            self.hand = self.order.nodes.newer(page);
            if !self.marks.spend(page) && evictable(page) {
                return Some(page);
            }
        }
        None
    }

    fn remove(&mut self, page: Page) {
        if self.hand == Some(page) {
            self.hand = self.order.nodes.newer(page);
        }
        self.order.remove(page);
    }
}
