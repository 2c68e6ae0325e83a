//! The mappings in one device's windows.
//!
//! Unmapping must wait for kernels, and a host that waits cannot keep the link busy. So an evicted
//! page's mapping is only marked stale, and its frame is mapped at the next page's address too. The
//! stream order keeps the two uses apart. A stale mapping is removed when its address or its memory
//! is needed, by when its kernels have long ended, or is revived if the page gets the same memory.
//!
//! A program's host can be far ahead of a page's write-back when it asks for the page again. So in
//! its heap a new mapping is *deferred*, to the mapper thread or else the launch that needs it, and
//! copies reach the frame by an alias.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use um_core::Result;
use um_core::backend::Fence;

use super::memory::{Reservation, Rights};
use crate::driver::cu;

struct Mapping {
    /// The handle of its memory.
    memory: u64,
    granted: bool,
    /// Its last users, once it is stale.
    last_users: Vec<Fence>,
}

/// What the mapper thread should do.
pub(super) enum Next {
    Nothing,
    /// The next page's stale mapping still has users.
    InUse,
    Remap(Remap),
}

/// A page that is being mapped outside the lock.
pub(super) struct Remap {
    address: u64,
    bytes: u64,
    frame: u64,
    rights: Arc<Rights>,
    /// What is mapped there, as far as it has got.
    mapping: Option<Mapping>,
}

impl Remap {
    pub fn run(&mut self) -> Result<()> {
        let (address, bytes) = (self.address, self.bytes as usize);
        if self.mapping.is_some() {
            // SAFETY: this is one whole mapping, and the work that used it has ended.
            unsafe { cu!(cuMemUnmap(address, bytes)) }?;
            self.mapping = None;
        }
        // SAFETY: the address is a page of one of our reservations, and has no mapping.
        unsafe { cu!(cuMemMap(address, bytes, 0, self.frame, 0)) }?;
        let granted = self.rights.grant(address, self.bytes);
        self.mapping =
            Some(Mapping { memory: self.frame, granted: granted.is_ok(), last_users: Vec::new() });
        granted
    }
}

/// The callers make the device's context current.
pub(super) struct Windows {
    page_bytes: u64,
    rights: Arc<Rights>,
    /// By device address.
    mappings: BTreeMap<u64, Mapping>,
    by_memory: FxHashMap<u64, FxHashSet<u64>>,
    /// The addresses whose frames are mapped only when they are granted.
    pub lazy: Range<u64>,
    /// The frame that each of those is waiting for.
    deferred: BTreeMap<u64, u64>,
    /// Whether the mapper thread runs, and the deferred pages that it has yet to look at.
    pub maps_ahead: bool,
    order: VecDeque<u64>,
    /// The page that it is mapping, which is not among the mappings meanwhile.
    being_mapped: Option<u64>,
    /// An address of its own, for each frame that has needed one.
    aliases: FxHashMap<u64, Reservation>,
}

impl Windows {
    pub fn new(page_bytes: u64, rights: Rights) -> Self {
        let (mappings, by_memory, lazy, deferred, aliases) = Default::default();
        let (maps_ahead, order, being_mapped) = Default::default();
        Self {
            page_bytes,
            rights: rights.into(),
            mappings,
            by_memory,
            lazy,
            deferred,
            maps_ahead,
            order,
            being_mapped,
            aliases,
        }
    }

    /// Notes the frames for the lazy pages from `first` on.
    pub fn defer(&mut self, first: u64, frames: &[u64]) {
        for (address, &frame) in (first..).step_by(self.page_bytes as usize).zip(frames) {
            if self.mappings.get(&address).is_none_or(|old| old.memory != frame) {
                self.deferred.insert(address, frame);
                self.order.extend(self.maps_ahead.then_some(address));
            }
        }
    }

    /// Takes out the first deferred page, if its address is idle.
    pub fn begin_next(&mut self) -> Next {
        while let Some(&address) = self.order.front() {
            let old = self.mappings.get(&address);
            let wanted = self.deferred.get(&address).copied();
            let Some(frame) = wanted.filter(|frame| old.is_none_or(|old| old.memory != *frame))
            else {
                self.order.pop_front();
                continue;
            };
            if !old.iter().flat_map(|old| &old.last_users).all(|user| user.has_passed()) {
                return Next::InUse;
            }
            self.being_mapped = self.order.pop_front();
            let (bytes, rights, mapping) =
                (self.page_bytes, self.rights.clone(), self.remove(address));
            return Next::Remap(Remap { address, bytes, frame, rights, mapping });
        }
        Next::Nothing
    }

    /// Puts that page back. If it has lost the frame meanwhile, its mapping is stale and has no users.
    pub fn end(&mut self, Remap { address, mapping, .. }: Remap) {
        self.being_mapped = None;
        let Some(mapping) = mapping else { return };
        if self.deferred.get(&address) == Some(&mapping.memory) {
            self.deferred.remove(&address);
        }
        self.insert(address, mapping);
    }

    pub fn is_being_mapped(&self, addresses: &Range<u64>) -> bool {
        let touches = |page: u64| page < addresses.end && addresses.start < page + self.page_bytes;
        self.being_mapped.is_some_and(touches)
    }

    pub fn forget_order(&mut self) {
        self.order.clear();
    }

    /// The longest piece of a copy at `address`. Lazy pages may each have an alias.
    pub fn longest_copy(&self, address: u64) -> u64 {
        if self.lazy.contains(&address) { self.page_bytes } else { 1 << 62 }
    }

    /// Where a copy can reach the byte at `address`, and the rest of its page.
    pub fn reach(&mut self, address: u64) -> Result<u64> {
        let (page, within) = (address - address % self.page_bytes, address % self.page_bytes);
        let revoked = || Some(self.mappings.get(&page).filter(|mapping| !mapping.granted)?.memory);
        let Some(frame) = self.deferred.get(&page).copied().or_else(revoked) else {
            return Ok(address);
        };
        let alias = match self.aliases.entry(frame) {
            Entry::Occupied(known) => known.get().base,
            Entry::Vacant(new) => {
                new.insert(Reservation::new(self.page_bytes, self.page_bytes)?).base
            }
        };
        self.map(alias, &[frame]).map(|()| alias + within)
    }

    /// Whether these handles are already mapped at the pages from `first` on.
    pub fn has(&self, first: u64, memories: &[u64]) -> bool {
        (first..).step_by(self.page_bytes as usize).zip(memories).all(|(address, memory)| {
            self.mappings.get(&address).is_some_and(|old| old.memory == *memory && old.granted)
        })
    }

    /// Maps a handle at each page from `first` on. After a failure it can be called again.
    pub fn map(&mut self, first: u64, memories: &[u64]) -> Result<()> {
        let addresses = (first..).step_by(self.page_bytes as usize);
        for (address, &memory) in addresses.zip(memories) {
            self.map_page(address, memory)?;
        }
        self.grant(first..first + memories.len() as u64 * self.page_bytes)
    }

    fn map_page(&mut self, address: u64, memory: u64) -> Result<()> {
        if self.mappings.get(&address).is_some_and(|old| old.memory == memory) {
            return Ok(());
        }
        self.unmap(address)?;
        // SAFETY: the address is a page of one of our reservations, and has no mapping.
        unsafe { cu!(cuMemMap(address, self.page_bytes as usize, 0, memory, 0)) }?;
        self.insert(address, Mapping { memory, granted: false, last_users: Vec::new() });
        Ok(())
    }

    fn insert(&mut self, address: u64, mapping: Mapping) {
        self.by_memory.entry(mapping.memory).or_default().insert(address);
        self.mappings.insert(address, mapping);
    }

    fn remove(&mut self, address: u64) -> Option<Mapping> {
        let mapping = self.mappings.remove(&address)?;
        if let Some(addresses) = self.by_memory.get_mut(&mapping.memory)
            && addresses.remove(&address)
            && addresses.is_empty()
        {
            self.by_memory.remove(&mapping.memory);
        }
        Some(mapping)
    }

    /// Gives access to the pages that these addresses touch. One call grants a whole run.
    pub fn grant(&mut self, addresses: Range<u64>) -> Result<()> {
        let first = addresses.start - addresses.start % self.page_bytes;
        while let Some((&address, &frame)) = self.deferred.range(first..addresses.end).next() {
            self.map_page(address, frame)?;
            self.deferred.remove(&address);
        }
        let pages = self.mappings.range_mut(first..addresses.end);
        let mut pages: Vec<_> = pages.filter(|(_, mapping)| !mapping.granted).collect();
        for run in pages.chunk_by_mut(|a, b| a.0 + self.page_bytes == *b.0) {
            self.rights.grant(*run[0].0, run.len() as u64 * self.page_bytes)?;
            run.iter_mut().for_each(|(_, mapping)| mapping.granted = true);
        }
        Ok(())
    }

    /// Takes access away from the mappings at these addresses that no range of `kept` touches.
    pub fn revoke(&mut self, addresses: Range<u64>, kept: &[Range<u64>]) -> Result<()> {
        let is_kept = |page: u64| {
            kept.iter().any(|range| range.start.max(page) < range.end.min(page + self.page_bytes))
        };
        let pages = self.mappings.range_mut(addresses);
        let mut pages: Vec<_> =
            pages.filter(|(address, mapping)| mapping.granted && !is_kept(**address)).collect();
        for run in pages.chunk_by_mut(|a, b| a.0 + self.page_bytes == *b.0) {
            // First, since a call that fails may have taken some of it.
            run.iter_mut().for_each(|(_, mapping)| mapping.granted = false);
            self.rights.revoke(*run[0].0, run.len() as u64 * self.page_bytes)?;
        }
        Ok(())
    }

    /// Marks mappings as stale.
    pub fn retire(&mut self, addresses: Range<u64>, last_users: &[Fence]) {
        for (_, mapping) in self.mappings.range_mut(addresses.clone()) {
            // Those from before it was revived are dropped: every use since has come after them.
            mapping.last_users = last_users.to_vec();
        }
        while let Some((&address, _)) = self.deferred.range(addresses.clone()).next() {
            self.deferred.remove(&address);
        }
    }

    /// Removes stale mappings now.
    pub fn unmap_range(&mut self, addresses: Range<u64>) -> Result<()> {
        while let Some((&address, _)) = self.mappings.range(addresses.clone()).next() {
            self.unmap(address)?;
        }
        Ok(())
    }

    /// Removes every mapping of some memory. They are all stale.
    pub fn unmap_memory(&mut self, memory: u64) -> Result<()> {
        let addresses = self.by_memory.get(&memory).cloned().unwrap_or_default();
        addresses.into_iter().try_for_each(|address| self.unmap(address))?;
        self.aliases.remove(&memory);
        Ok(())
    }

    /// Removes the aliases, once their copies have ended.
    pub fn unmap_aliases(&mut self) -> Result<()> {
        let frames: Vec<u64> = self.aliases.keys().copied().collect();
        frames.into_iter().try_for_each(|frame| self.unmap_memory(frame))
    }

    fn unmap(&mut self, address: u64) -> Result<()> {
        let Some(Mapping { last_users, .. }) = self.mappings.get(&address) else {
            return Ok(());
        };
        last_users.iter().try_for_each(|fence| fence.wait())?;
        // SAFETY: this is one whole mapping, and the work that used it has ended.
        unsafe { cu!(cuMemUnmap(address, self.page_bytes as usize)) }?;
        self.remove(address);
        Ok(())
    }
}
