//! Least recently used.

use super::list::{List, Nodes};
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Lru {
    nodes: Nodes<()>,
    queue: List,
}

impl Lru {
    pub fn oldest_first(&self) -> impl Iterator<Item = Page> {
        self.queue.oldest_first(&self.nodes)
    }

    /// The most recently used page that is evictable.
    pub fn newest(&self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.queue.newest_where(&self.nodes, evictable)
    }
}

impl Policy for Lru {
    #[inline]
    fn hit(&mut self, page: Page) {
        self.queue.renew(&mut self.nodes, page);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        self.queue.push(&mut self.nodes, page);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.queue.oldest_where(&self.nodes, evictable)
    }

    #[inline]
    fn warm(&self, pages: &[Page]) {
        self.nodes.warm(pages);
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        self.queue.unlink(&mut self.nodes, page);
    }
}
