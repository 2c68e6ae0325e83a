//! CLOCK: a queue in which a page that was hit gets a second round. The bit is clear on insertion.

use super::fifo::Fifo;
use super::list::grown;
use super::{Page, Policy};

#[derive(Default)]
pub(super) struct Clock {
    ring: Fifo,
    /// Apart from the links, so that hits touch little memory.
    referenced: Vec<bool>,
}

impl Policy for Clock {
    fn hit(&mut self, page: Page) {
        self.referenced[page.index()] = true;
    }

    fn insert(&mut self, page: Page) {
        *grown(&mut self.referenced, page.index()) = false;
        self.ring.insert(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        let Fifo { nodes, queue } = &mut self.ring;
        // The first round clears every bit, so the second finds any evictable page.
        for _ in 0..2 * queue.len() {
            let page = queue.oldest()?;
            if !std::mem::take(&mut self.referenced[page.index()]) && evictable(page) {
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
