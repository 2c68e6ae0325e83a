//! Per-page state in a `Vec`, and doubly linked lists threaded through it.
//!
//! Several [`List`]s may share one [`Nodes`], with each page on at most one of them. A page's
//! links and its policy's data lie side by side, so reaching both costs one cache line.

use std::ops::{Index, IndexMut};

use super::Page;
use crate::cache::warm;

const NIL: u32 = u32::MAX;

/// The element at `index`, after extending `items` with defaults to hold it.
#[inline]
pub(super) fn grown<T: Default + Clone>(items: &mut Vec<T>, index: usize) -> &mut T {
    #[cold]
    fn grow<T: Default + Clone>(items: &mut Vec<T>, index: usize) {
        // Doubling would leave up to half of the memory unused.
        let len = index + 1 + (index / 32).max(63);
        items.reserve_exact(len - items.len());
        items.resize(len, T::default());
    }
    if index >= items.len() {
        grow(items, index);
    }
    &mut items[index]
}

#[derive(Clone, Default)]
struct Node<T> {
    older: u32,
    newer: u32,
    data: T,
}

/// The links and data of every page seen.
#[derive(Default)]
pub(super) struct Nodes<T>(Vec<Node<T>>);

impl<T: Default + Clone> Nodes<T> {
    #[inline]
    pub fn warm(&self, pages: &[Page]) {
        pages.iter().for_each(|page| warm(&self.0, page.index()));
    }

    /// The data of a page that may be new.
    #[inline]
    pub fn entry(&mut self, page: Page) -> &mut T {
        &mut grown(&mut self.0, page.index()).data
    }

    /// The neighbour of a listed page on the side of the newest.
    #[inline]
    pub fn newer(&self, page: Page) -> Option<Page> {
        linked(self.0[page.index()].newer)
    }

    /// The neighbour of a listed page on the side of the oldest.
    #[inline]
    pub fn older(&self, page: Page) -> Option<Page> {
        linked(self.0[page.index()].older)
    }
}

impl<T> Index<Page> for Nodes<T> {
    type Output = T;

    #[inline]
    fn index(&self, page: Page) -> &T {
        &self.0[page.index()].data
    }
}

impl<T> IndexMut<Page> for Nodes<T> {
    #[inline]
    fn index_mut(&mut self, page: Page) -> &mut T {
        &mut self.0[page.index()].data
    }
}

#[inline]
fn linked(link: u32) -> Option<Page> {
    (link != NIL).then_some(Page(link))
}

/// Pages in order from oldest to newest.
#[derive(Clone, Copy)]
pub(super) struct List {
    oldest: u32,
    newest: u32,
    len: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { oldest: NIL, newest: NIL, len: 0 }
    }
}

impl List {
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn oldest(&self) -> Option<Page> {
        linked(self.oldest)
    }

    #[inline]
    pub fn newest(&self) -> Option<Page> {
        linked(self.newest)
    }

    /// Adds a page that is on no list, as the newest.
    #[inline]
    pub fn push<T: Default + Clone>(&mut self, nodes: &mut Nodes<T>, page: Page) {
        let node = grown(&mut nodes.0, page.index());
        (node.older, node.newer) = (self.newest, NIL);
        match nodes.0.get_mut(self.newest as usize) {
            Some(newest) => newest.newer = page.0,
            None => self.oldest = page.0,
        }
        self.newest = page.0;
        self.len += 1;
    }

    /// Takes out a page that is on this list.
    #[inline]
    pub fn unlink<T>(&mut self, nodes: &mut Nodes<T>, page: Page) {
        let Node { older, newer, .. } = nodes.0[page.index()];
        match nodes.0.get_mut(older as usize) {
            Some(node) => node.newer = newer,
            None => self.oldest = newer,
        }
        match nodes.0.get_mut(newer as usize) {
            Some(node) => node.older = older,
            None => self.newest = older,
        }
        self.len -= 1;
    }

    /// Makes a page that is on this list the newest.
    #[inline]
    pub fn renew<T: Default + Clone>(&mut self, nodes: &mut Nodes<T>, page: Page) {
        self.unlink(nodes, page);
        self.push(nodes, page);
    }

    #[inline]
    pub fn oldest_first<T: Default + Clone>(&self, nodes: &Nodes<T>) -> impl Iterator<Item = Page> {
        std::iter::successors(self.oldest(), |&page| nodes.newer(page))
    }

    #[inline]
    pub fn oldest_where<T: Default + Clone>(
        &self,
        nodes: &Nodes<T>,
        accept: &dyn Fn(Page) -> bool,
    ) -> Option<Page> {
        self.oldest_first(nodes).find(|&page| accept(page))
    }

    #[inline]
    pub fn newest_where<T: Default + Clone>(
        &self,
        nodes: &Nodes<T>,
        accept: &dyn Fn(Page) -> bool,
    ) -> Option<Page> {
        std::iter::successors(self.newest(), |&page| nodes.older(page)).find(|&page| accept(page))
    }
}
