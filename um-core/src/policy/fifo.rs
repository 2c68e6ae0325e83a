//! First in, first out. The other policies that keep a single queue build on it.

use super::list::{List, Nodes};
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Fifo {
    pub nodes: Nodes<()>,
    pub queue: List,
}

impl Policy for Fifo {
    #[inline]
    fn insert(&mut self, page: Page) {
        self.queue.push(&mut self.nodes, page);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.queue.oldest_where(&self.nodes, evictable)
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        self.queue.unlink(&mut self.nodes, page);
    }
}
