//! ARC: pages used once and pages used again have an LRU queue each, and a return of a page lately
//! evicted from either moves the target size in its favour. The target is a real number.

use super::queues::{NONE, Queues};
use super::{Page, Policy, Setting};

const ONCE: u8 = 1;
const AGAIN: u8 = 2;
const ONCE_GHOST: u8 = 3;
const AGAIN_GHOST: u8 = 4;
/// Prefetched and not yet requested. Its first hit is its first use, not its second.
const EARLY: u8 = 5;

#[derive(Default)]
pub(super) struct Arc {
    queues: Queues,
    capacity: usize,
    /// The size that `ONCE` should have.
    target: f64,
    /// The queue that the page being admitted was on.
    incoming: u8,
}

impl Policy for Arc {
    fn configure(&mut self, setting: Setting) {
        self.capacity = setting.capacity;
        self.target = self.target.min(setting.capacity as f64);
    }

    #[inline]
    fn hit(&mut self, page: Page) {
        match self.queues.of(page) {
            EARLY => self.queues.put(page, ONCE),
            _ => self.queues.put(page, AGAIN),
        }
    }

    #[inline]
    fn miss(&mut self, page: Page) {
        self.incoming = self.queues.of(page);
        let [once, again] = [ONCE_GHOST, AGAIN_GHOST].map(|queue| self.queues.len(queue) as f64);
        if self.incoming == ONCE_GHOST {
            self.target = (self.target + (again / once).max(1.0)).min(self.capacity as f64);
        } else if self.incoming == AGAIN_GHOST {
            self.target = (self.target - (once / again).max(1.0)).max(0.0);
        }
    }

    #[inline]
    fn insert(&mut self, page: Page) {
        self.incoming = NONE;
        let queues = &mut self.queues;
        let queue = if queues.of(page) == NONE { ONCE } else { AGAIN };
        queues.put(page, queue);
        queues.trim(ONCE_GHOST, self.capacity.saturating_sub(queues.len(ONCE)));
        let others = queues.len(ONCE) + queues.len(AGAIN) + queues.len(ONCE_GHOST);
        queues.trim(AGAIN_GHOST, self.capacity.saturating_mul(2).saturating_sub(others));
    }

    fn prefetched(&mut self, page: Page) {
        self.miss(page);
        let new = self.incoming == NONE;
        self.insert(page);
        if new {
            self.queues.put(page, EARLY);
        }
    }

    #[inline]
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let once = self.queues.len(ONCE) as f64;
        let over = once > self.target || (once == self.target && self.incoming == AGAIN_GHOST);
        let order = if over { [EARLY, ONCE, AGAIN] } else { [EARLY, AGAIN, ONCE] };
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
        let ghost = match self.queues.of(page) {
            ONCE => ONCE_GHOST,
            AGAIN => AGAIN_GHOST,
            _ => NONE,
        };
        self.queues.put(page, ghost);
    }

    fn forget(&mut self, page: Page) {
        self.queues.put(page, NONE);
    }
}
