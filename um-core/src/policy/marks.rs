//! A count of reuses for each page, up to `MOST`, for the policies with a hand that spends them.
//!
//! The counts lie apart from any links, so a hit touches one byte.

use super::Page;
use super::list::grown;
use crate::cache::warm;

/// -1 stands for a prefetched page, whose first hit is no reuse.
#[derive(Default)]
pub(super) struct Marks<const MOST: i8>(Vec<i8>);

impl<const MOST: i8> Marks<MOST> {
    #[inline]
    pub fn insert(&mut self, page: Page) {
        *grown(&mut self.0, page.index()) = 0;
    }

    #[inline]
    pub fn warm(&self, pages: &[Page]) {
        pages.iter().for_each(|page| warm(&self.0, page.index()));
    }

    pub fn prefetched(&mut self, page: Page) {
        *grown(&mut self.0, page.index()) = -1;
    }

    #[inline]
    pub fn hit(&mut self, page: Page) {
        let count = &mut self.0[page.index()];
        *count = (*count + 1).min(MOST);
    }

    #[inline]
    pub fn count(&self, page: Page) -> i8 {
        self.0[page.index()]
    }

    /// Takes one off the count, if it has one.
    #[inline]
    pub fn spend(&mut self, page: Page) -> bool {
        let count = &mut self.0[page.index()];
        let marked = *count > 0;
        *count -= i8::from(marked);
        marked
    }
}
