//! SIEVE: a hand goes from the oldest page to the newest, and
//! evicts the first that was not hit since it last passed. Survivors keep their places.

use super::fifo::Fifo;
use super::list::grown;
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Sieve {
    order: Fifo,
    visited: Vec<bool>,
    /// The next page to look at; `None` for the oldest.
    hand: Option<Page>,
}

impl Policy for Sieve {
    fn hit(&mut self, page: Page) {
        self.visited[page.index()] = true;
    }

    fn insert(&mut self, page: Page) {
        self.order.insert(page);
        *grown(&mut self.visited, page.index()) = false;
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        for _ in 0..2 * self.order.queue.len() {
            let page = self.hand.or(self.order.queue.oldest())?;
            self.hand = self.order.nodes.newer(page);
            if !std::mem::take(&mut self.visited[page.index()]) && evictable(page) {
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
