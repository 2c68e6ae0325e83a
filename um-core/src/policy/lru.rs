//! Least recently used.

use ::lru::LruCache;

use super::{Page, Policy};

pub(super) struct Lru(LruCache<Page, ()>);

impl Default for Lru {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl Policy for Lru {
    fn hit(&mut self, page: Page) {
        self.0.promote(&page);
    }

    fn insert(&mut self, page: Page) {
        self.0.put(page, ());
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.0.iter().rev().map(|(page, ())| *page).find(|page| evictable(*page))
    }

    fn remove(&mut self, page: Page) {
        self.0.pop(&page);
    }
}
