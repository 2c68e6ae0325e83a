//! Keeping the heap's host pages within their limit.
//!
//! A resident page needs no host page. So blocks are admitted while their pages fit the frames and
//! the host pages together, less one page to swap through, and at the limit a resident page's host
//! copy is given up.

use super::DEVICE;
use crate::engine::Engine;
use crate::engine::content::Content;
use crate::policy::Page;
use crate::{Error, ErrorKind, Location, Result, format_size};

impl Engine {
    /// How many more host pages the heap may have.
    pub(super) fn host_room(&self) -> u64 {
        self.most_host_pages().saturating_sub((self.heap.host_pages + self.host_shelves()) as u64)
    }

    /// One page of the limit is the back end's, to make a host page fit for mapping in place.
    fn most_host_pages(&self) -> u64 {
        (self.heap.host_limit >> self.page_shift).saturating_sub(1)
    }

    /// Refuses this many more live pages if there might be nowhere to keep them.
    pub(super) fn admit(&self, pages: u64) -> Result<()> {
        let frames = self.pools[DEVICE.0].capacity as u64;
        let room = self.most_host_pages().saturating_sub(1);
        if pages > 0 && self.heap.live_pages as u64 + pages > frames.saturating_add(room) {
            return Err(self.over_host_limit(pages));
        }
        Ok(())
    }

    fn over_host_limit(&self, more: u64) -> Error {
        let size = |pages: u64| format_size(pages << self.page_shift);
        Error::new(
            ErrorKind::OutOfHostMemory,
            format!(
                "the program needs {}, and the budget of {} with the host memory limit of {} holds \
                 less; raise the limit",
                size(self.heap.live_pages as u64 + more),
                size(self.pools[DEVICE.0].capacity as u64),
                format_size(self.heap.host_limit),
            ),
        )
    }

    /// Makes sure that the heap may have one more host page.
    pub(in crate::engine) fn make_host_room(&mut self) -> Result<()> {
        if self.host_room() > 0 {
            return Ok(());
        }
        let copies = self.heap.pages.iter().copied().filter(|&page| {
            // A page that has only just got its frame may not have been filled.
            let unfilled = |(_, content): (_, &Content)| !content.at.contains(DEVICE);
            self.table[page].has_host_page
                && self.slot(page, DEVICE).state.is_resident()
                && !self.content.stored(self.page_span(page)).any(unfilled)
        });
        // The page that is needed first is the least likely to leave before it is written again.
        let page = copies.min_by_key(|&page| self.distance(page));
        let page = page.ok_or_else(|| self.over_host_limit(0))?;
        self.mark_absent(self.page_span(page), Location::Host);
        self.release_host_page(page);
        self.heap.queues.remove(page);
        Ok(())
    }

    /// Gives up the host page, if it has one, of a page that is being written in its frame.
    pub(super) fn release_outdated_host_page(&mut self, page: Page) {
        if self.table[page].has_host_page && self.slot(page, DEVICE).state.is_resident() {
            self.release_host_page(page);
        }
    }

    /// Counts a host page that a page has just got, or given up.
    pub(in crate::engine) fn count_host_page(&mut self, page: Page) {
        if self.is_in_heap(page) {
            match self.table[page].has_host_page {
                true => self.heap.host_pages += 1,
                false => self.heap.host_pages -= 1,
            }
        }
    }
}
