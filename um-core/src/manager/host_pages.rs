//! Committed host pages: their limit, and a pool of freed ones for the next buffer.
//!
//! The engine commits a page at once but releases it by a step, which runs later. So it can commit
//! a page again while the release is still queued, and pages are counted, not flagged.

use lru::LruCache;
use rustc_hash::FxHashMap;

use super::hazards::Fences;
use crate::backend::{Backend, RegionId, Span};
use crate::{Error, ErrorKind, Result, format_size};

/// Freed pages beyond this much go back to the system.
const POOL_BYTES: u64 = 256 << 20;

pub(super) struct HostPages {
    page_bytes: u64,
    limit: u64,
    used: FxHashMap<u64, u32>,
    /// With the fences of their last users.
    idle: LruCache<Span, Fences>,
}

impl HostPages {
    pub fn new(page_bytes: u64, limit: u64) -> Self {
        Self { page_bytes, limit, used: FxHashMap::default(), idle: LruCache::unbounded() }
    }

    pub fn bytes(&self) -> u64 {
        (self.used.len() + self.idle.len()) as u64 * self.page_bytes
    }

    pub fn commit(&mut self, page: Span, backend: &dyn Backend) -> Result<()> {
        if !self.used.contains_key(&page.start) && self.idle.pop(&page).is_none() {
            self.shrink_to(self.limit.saturating_sub(self.page_bytes), backend);
            if self.bytes() + self.page_bytes > self.limit {
                return Err(over_limit(self.limit));
            }
            backend.commit(page)?;
        }
        *self.used.entry(page.start).or_default() += 1;
        Ok(())
    }

    pub fn release(&mut self, page: Span, last_users: Fences, backend: &dyn Backend) {
        match self.used.remove(&page.start) {
            Some(1) => drop(self.idle.put(page, last_users)),
            Some(count) => drop(self.used.insert(page.start, count - 1)),
            None => {}
        }
        self.shrink_to(self.used.len() as u64 * self.page_bytes + POOL_BYTES, backend);
    }

    /// The fences that keep idle pages from being freed.
    pub fn last_users(&self) -> Fences {
        self.idle.iter().flat_map(|(_, fences)| fences.iter().cloned()).collect()
    }

    /// Forgets the idle pages of a region that the back end is about to release.
    pub fn forget(&mut self, region: RegionId) {
        let pages = self.idle.iter().map(|(page, _)| *page);
        for page in pages.filter(|page| page.region() == region).collect::<Vec<_>>() {
            self.idle.pop(&page);
        }
    }

    /// Frees idle pages, oldest first, until one is still in use or cannot be freed.
    fn shrink_to(&mut self, bytes: u64, backend: &dyn Backend) {
        while self.bytes() > bytes
            && let Some((page, fences)) = self.idle.peek_lru()
            && fences.iter().all(|fence| fence.has_passed())
            && backend.decommit(*page).is_ok()
        {
            self.idle.pop_lru();
        }
    }
}

pub(super) fn over_limit(limit: u64) -> Error {
    Error::new(
        ErrorKind::OutOfHostMemory,
        format!(
            "the data needs more than the host memory limit of {}; free some buffers, back them \
             with a file, or raise the limit",
            format_size(limit)
        ),
    )
}
