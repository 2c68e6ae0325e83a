//! Least recently used.

use super::fifo::Fifo;
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Lru(Fifo);

impl Lru {
    pub fn oldest_first(&self) -> impl Iterator<Item = Page> {
        self.0.queue.oldest_first(&self.0.nodes)
    }

    /// The most recently used page that is evictable.
    pub fn newest(&self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.queue.newest_where(&self.0.nodes, evictable)
    }
}

impl Policy for Lru {
    #[inline]
    fn hit(&mut self, page: Page) {
        self.0.queue.renew(&mut self.0.nodes, page);
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        self.0.insert(page);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.victim(evictable)
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        self.0.remove(page);
    }
}
