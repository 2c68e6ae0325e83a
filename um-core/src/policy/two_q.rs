//! 2Q: a new page passes through a FIFO queue, where hits do not count. If it returns while its
//! ghost lasts, it joins the main queue, which is an LRU.

use super::parameters::{Parameters, Share};
use super::queues::{NONE, Queues};
use super::{Page, Policy, Setting};
use crate::Result;

const NEW: u8 = 1;
const MAIN: u8 = 2;
const GHOST: u8 = 3;

pub(super) struct TwoQ {
    queues: Queues,
    new: Share,
    ghost: Share,
    new_size: usize,
    ghost_size: usize,
}

impl TwoQ {
    pub fn new(parameters: &mut Parameters<'_>) -> Result<Self> {
        Ok(Self {
            queues: Queues::default(),
            new: parameters.share("in", 1.0)?.unwrap_or(Share::percent(25)),
            ghost: parameters.share("out", 100.0)?.unwrap_or(Share::percent(50)),
            new_size: 0,
            ghost_size: 0,
        })
    }
}

impl Policy for TwoQ {
    fn configure(&mut self, setting: Setting) {
        self.new_size = self.new.of(setting.capacity);
        self.ghost_size = self.ghost.of(setting.capacity);
    }

    #[inline]
    fn hit(&mut self, page: Page) {
        if self.queues.of(page) == MAIN {
            self.queues.put(page, MAIN);
        }
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        let queue = if self.queues.of(page) == GHOST { MAIN } else { NEW };
        self.queues.put(page, queue);
        self.queues.trim(GHOST, self.ghost_size);
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let order = if self.queues.len(NEW) > self.new_size { [NEW, MAIN] } else { [MAIN, NEW] };
        order.into_iter().find_map(|queue| self.queues.oldest_where(queue, evictable))
    }

    #[inline]
    fn warm(&self, pages: &[Page]) {
        self.queues.warm(pages);
    }

    #[inline]
    fn warm_further(&self, pages: &[Page]) {
        self.queues.warm_places(pages);
    }

    #[inline]
    fn remove(&mut self, page: Page) {
        let queue = if self.queues.of(page) == NEW { GHOST } else { NONE };
        self.queues.put(page, queue);
    }

    fn forget(&mut self, page: Page) {
        self.queues.put(page, NONE);
    }
}
