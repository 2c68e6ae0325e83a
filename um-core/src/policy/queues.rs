//! A few numbered queues, with each page on at most one, for policies that move pages among them.

use super::Page;
use super::list::{List, Nodes};

#[derive(Default)]
pub(super) struct Queues {
    /// The number of each page's queue, from 1, or [`NONE`].
    nodes: Nodes<u8>,
    lists: [List; 8],
}

/// The queue of a page that is on none.
pub(super) const NONE: u8 = 0;

impl Queues {
    #[inline]
    pub fn of(&mut self, page: Page) -> u8 {
        *self.nodes.entry(page)
    }

    #[inline]
    pub fn len(&self, queue: u8) -> usize {
        self.lists[usize::from(queue)].len()
    }

    #[inline]
    pub fn oldest(&self, queue: u8) -> Option<Page> {
        self.lists[usize::from(queue)].oldest()
    }

    #[inline]
    pub fn oldest_where(&self, queue: u8, accept: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.lists[usize::from(queue)].oldest_where(&self.nodes, accept)
    }

    /// Takes the page off its queue and makes it the newest of `queue`; either may be [`NONE`].
    #[inline]
    pub fn put(&mut self, page: Page, queue: u8) {
        let from = std::mem::replace(self.nodes.entry(page), queue);
        if from != NONE {
            self.lists[usize::from(from)].unlink(&mut self.nodes, page);
        }
        if queue != NONE {
            self.lists[usize::from(queue)].push(&mut self.nodes, page);
        }
    }

    /// Drops the oldest pages of a queue until at most `len` are left.
    #[inline]
    pub fn trim(&mut self, queue: u8, len: usize) {
        while self.len(queue) > len
            && let Some(page) = self.oldest(queue)
        {
            self.put(page, NONE);
        }
    }
}
