//! Clean-first LRU: among the least recently used pages (the window), a clean one goes before any
//! dirty one, which would have to be written back. With no writes it is LRU.

use super::list::{List, Nodes};
use super::parameters::{Parameters, Share};
use super::{Page, Policy, Setting};
use crate::Result;

const RECENT: usize = 0;
const OLD_CLEAN: usize = 1;
const OLD_DIRTY: usize = 2;

#[derive(Clone, Copy, Default)]
struct Entry {
    list: u8,
    dirty: bool,
}

pub(super) struct CleanFirstLru {
    nodes: Nodes<Entry>,
    lists: [List; 3],
    window: Share,
    recent_size: usize,
}

impl CleanFirstLru {
    pub fn new(parameters: &mut Parameters<'_>) -> Result<Self> {
        let window = parameters.share("window", 1.0)?.unwrap_or(Share::percent(25));
        Ok(Self { nodes: Nodes::default(), lists: Default::default(), window, recent_size: 0 })
    }

    fn enter(&mut self, page: Page, list: usize) {
        self.lists[list].push(&mut self.nodes, page);
        self.nodes[page].list = list as u8;
    }

    fn unlink(&mut self, page: Page) {
        self.lists[usize::from(self.nodes[page].list)].unlink(&mut self.nodes, page);
    }

    fn put_in_window(&mut self, page: Page) {
        self.unlink(page);
        self.enter(page, if self.nodes[page].dirty { OLD_DIRTY } else { OLD_CLEAN });
    }

    fn fill_window(&mut self) {
        while self.lists[RECENT].len() > self.recent_size
            && let Some(page) = self.lists[RECENT].oldest()
        {
            self.put_in_window(page);
        }
    }
}

impl Policy for CleanFirstLru {
    fn configure(&mut self, setting: Setting) {
        self.recent_size = setting.capacity - self.window.of(setting.capacity);
        self.fill_window();
    }

    fn hit(&mut self, page: Page) {
        self.unlink(page);
        self.enter(page, RECENT);
        self.fill_window();
    }

    fn insert(&mut self, page: Page) {
        self.nodes.entry(page).dirty = false;
        self.enter(page, RECENT);
        self.fill_window();
    }

    fn mark_dirty(&mut self, page: Page, dirty: bool) {
        self.nodes[page].dirty = dirty;
        if usize::from(self.nodes[page].list) != RECENT {
            self.put_in_window(page);
        }
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let oldest = |list: usize| self.lists[list].oldest_where(&self.nodes, evictable);
        [OLD_CLEAN, OLD_DIRTY, RECENT].into_iter().find_map(oldest)
    }

    fn warm(&self, pages: &[Page]) {
        self.nodes.warm(pages);
    }

    fn remove(&mut self, page: Page) {
        self.unlink(page);
    }
}
