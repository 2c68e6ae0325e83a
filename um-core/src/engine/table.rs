//! The pages that have been touched, numbered densely for policies.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Index, IndexMut, Range};

use crate::backend::Locations;
use crate::policy::Page;
use crate::sorted::Sorted;

/// What is known of a page, whichever device asks.
#[derive(Clone, Copy, Default)]
#[repr(Rust, packed(2))]
pub(super) struct Entry {
    /// The page's address over the page size.
    pub number: u64,
    /// How many steps must have run before the page is as the engine believes.
    pub ready_at: u64,
    /// Who can use it at the unified address without a fault.
    pub exposed: Locations,
    pub has_host_page: bool,
    /// Device requests since the host last used it.
    pub visits: u8,
    /// Round trips in a row that had one device request and a write on each side.
    pub bounces: u8,
}

#[derive(Default)]
pub(super) struct Table {
    by_number: Sorted<Page>,
    entries: Vec<Entry>,
    /// Lowest first, so that numbers keep following the order of first use.
    vacant: BinaryHeap<Reverse<Page>>,
}

impl Table {
    pub fn len(&self) -> usize {
        self.by_number.len()
    }

    pub fn find(&self, number: u64) -> Option<Page> {
        self.by_number.get(number, number_in(&self.entries)).copied()
    }

    pub fn touched(&self, numbers: Range<u64>) -> impl Iterator<Item = Page> {
        let pages = self.by_number.up_from(numbers.start, number_in(&self.entries)).copied();
        pages.take_while(move |page| self[*page].number < numbers.end)
    }

    pub fn touch(&mut self, number: u64) -> Page {
        self.find(number).unwrap_or_else(|| {
            let page = self.vacant.pop().map_or(Page::new(self.entries.len() as u32), |low| low.0);
            *grown(&mut self.entries, page) = Entry { number, ..Entry::default() };
            self.by_number.insert(page, number_in(&self.entries));
            page
        })
    }

    pub fn forget(&mut self, page: Page) {
        self.by_number.remove(self[page].number, number_in(&self.entries));
        self.vacant.push(Reverse(page));
    }
}

fn number_in(entries: &[Entry]) -> impl Fn(&Page) -> u64 {
    |page| entries[page.index()].number
}

impl Index<Page> for Table {
    type Output = Entry;

    fn index(&self, page: Page) -> &Entry {
        &self.entries[page.index()]
    }
}

impl IndexMut<Page> for Table {
    fn index_mut(&mut self, page: Page) -> &mut Entry {
        &mut self.entries[page.index()]
    }
}

/// The page's item, made if need be. Growing in small steps wastes less than `Vec`'s doubling.
pub(super) fn grown<T: Clone + Default>(items: &mut Vec<T>, page: Page) -> &mut T {
    let len = page.index() + 1;
    if len > items.len() {
        if len > items.capacity() {
            items.reserve_exact(len - items.len() + len / 32);
        }
        items.resize(len, T::default());
    }
    &mut items[page.index()]
}
