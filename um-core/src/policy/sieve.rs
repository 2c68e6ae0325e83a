//! SIEVE: a hand goes from the oldest page to the newest, and
//! evicts the first that was not hit since it last passed. Survivors keep their places.

use super::list::{List, Nodes};
use super::marks::Marks;
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Sieve {
    nodes: Nodes<()>,
    queue: List,
    marks: Marks<1>,
    /// The next page to look at; `None` for the oldest.
    hand: Option<Page>,
}

impl Policy for Sieve {
    #[inline]
    fn hit(&mut self, page: Page) {
        self.marks.hit(page);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        self.queue.push(&mut self.nodes, page);
        self.marks.insert(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.insert(page);
        self.marks.prefetched(page);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        for _ in 0..2 * self.queue.len() {
            let page = self.hand.or(self.queue.oldest())?;
            self.hand = self.nodes.newer(page);
            if !self.marks.spend(page) && evictable(page) {
                return Some(page);
            }
        }
        None
    }

    #[inline]
    fn warm(&self, pages: &[Page]) {
        self.nodes.warm(pages);
        self.marks.warm(pages);
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        if self.hand == Some(page) {
            self.hand = self.nodes.newer(page);
        }
        self.queue.unlink(&mut self.nodes, page);
    }
}
