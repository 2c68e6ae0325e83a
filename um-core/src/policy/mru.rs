//! Most recently used: LRU's order, taken from the other end.

use super::lru::Lru;
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Mru(Lru);

impl Policy for Mru {
    fn hit(&mut self, page: Page) {
        self.0.hit(page);
    }

    fn insert(&mut self, page: Page) {
        self.0.insert(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.newest(evictable)
    }

    fn remove(&mut self, page: Page) {
        self.0.remove(page);
    }
}
