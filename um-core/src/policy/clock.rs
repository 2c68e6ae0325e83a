//! CLOCK: a queue in which a page that was hit gets a second round. The bit is clear on insertion.

use super::fifo::Fifo;
use super::marks::Marks;
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Clock {
    ring: Fifo,
    marks: Marks<1>,
}

impl Policy for Clock {
    fn hit(&mut self, page: Page) {
        self.marks.hit(page);
    }

    fn insert(&mut self, page: Page) {
        self.marks.insert(page);
        self.ring.insert(page);
    }

    fn prefetched(&mut self, page: Page) {
        self.insert(page);
        self.marks.prefetched(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let Fifo { nodes, queue } = &mut self.ring;
        // The first round clears every bit, so the second finds any evictable page.
        for _ in 0..2 * queue.len() {
            let page = queue.oldest()?;
            if !self.marks.spend(page) && evictable(page) {
                return Some(page);
            }
            queue.renew(nodes, page);
        }
        None
    }

    fn remove(&mut self, page: Page) {
        self.ring.remove(page);
    }
}
