//! Allocating and freeing: regions from the back end, and buffers within them.
//!
//! Ordinary buffers come from arenas, so that allocating and freeing them calls no driver. A file
//! or adopted memory has a region to itself.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::hazards::wait_for;
use super::heap::Heap;
use super::leftovers::Leftover;
use super::shared::{Locked, Shared};
use crate::backend::{Addresses, Home, RegionId, Span};
use crate::engine::{Input, RegionKind};
use crate::{Error, Result, format_size};

/// Every buffer starts at a multiple of this, as CUDA's own allocations do.
pub(crate) const ALIGNMENT: u64 = 256;
/// A buffer of fewer pages than this shares its pages, unless it fills them exactly.
const PACKED_PAGES: u64 = 4;

pub(crate) struct Region {
    pub span: Span,
    pub kind: RegionKind,
    pub home: Home,
    pub addresses: Addresses,
}

#[derive(Default)]
pub(super) struct Regions {
    live: FxHashMap<RegionId, Arc<Region>>,
    heaps: FxHashMap<RegionKind, Heap>,
    unused_ids: Vec<RegionId>,
    next_id: u32,
}

impl Regions {
    pub fn get(&self, id: RegionId) -> Option<&Arc<Region>> {
        self.live.get(&id)
    }

    pub fn ids(&self) -> Vec<RegionId> {
        self.live.keys().copied().collect()
    }

    fn heap(&mut self, kind: RegionKind) -> &mut Heap {
        self.heaps.entry(kind).or_default()
    }
}

pub(crate) fn check_size(bytes: u64) -> Result<()> {
    if bytes <= RegionId::MAX_BYTES {
        return Ok(());
    }
    let (bytes, limit) = (format_size(bytes), format_size(RegionId::MAX_BYTES));
    Err(Error::invalid(format!("a buffer of {bytes} is past the limit of {limit}")))
}

impl Shared {
    /// The kind of arena for an ordinary buffer.
    pub fn kind_for(&self, bytes: u64) -> RegionKind {
        let page = self.page_bytes();
        let whole = bytes >= PACKED_PAGES * page || bytes > 0 && bytes.is_multiple_of(page);
        if whole { RegionKind::Paged } else { RegionKind::Packed }
    }

    /// Takes at least `bytes` of zeros from an arena.
    pub fn allocate(&self, bytes: u64, kind: RegionKind) -> Result<(Arc<Region>, Span)> {
        check_size(bytes)?;
        let unit = if kind == RegionKind::Paged { self.page_bytes() } else { ALIGNMENT };
        let bytes = bytes.max(1).next_multiple_of(unit);
        let mut state = self.lock()?;
        if matches!(kind, RegionKind::AlwaysMapped(_)) {
            self.check_mappable(&state, bytes)?;
        }
        let span = loop {
            if let Some(span) = state.regions.heap(kind).take(bytes) {
                break span;
            }
            let size = bytes.max(self.abilities.arena_bytes).next_multiple_of(self.page_bytes());
            let arena = self.reserve(&mut state, size, kind, Home::Pages)?;
            let heap = state.regions.heap(kind);
            heap.insert(arena.span);
            heap.arenas += 1;
        };
        let region = state.regions.live[&span.region()].clone();
        state.watchers.add(span);
        if matches!(kind, RegionKind::AlwaysMapped(_)) {
            let mapped = self
                .apply_patiently(&mut state, &Input::Allocate(span), |_| Ok(()))
                .and_then(|ready_at| self.drive(&mut state, ready_at))
                .and_then(|()| self.settle(&mut state, span, true));
            if let Err(error) = mapped {
                let _ = self.vacate(&mut state, &region, span);
                return Err(error);
            }
        }
        Ok((region, span))
    }

    /// Makes a region for a file or adopted memory.
    pub fn attach(&self, bytes: u64, kind: RegionKind, home: Home) -> Result<Arc<Region>> {
        check_size(bytes)?;
        let mut state = self.lock()?;
        let region = self.reserve(&mut state, bytes, kind, home)?;
        state.watchers.add(region.span);
        Ok(region)
    }

    fn reserve(
        &self,
        state: &mut Locked<'_>,
        bytes: u64,
        kind: RegionKind,
        home: Home,
    ) -> Result<Arc<Region>> {
        let regions = &mut state.regions;
        let id = regions.unused_ids.pop().unwrap_or_else(|| {
            regions.next_id += 1;
            RegionId(regions.next_id - 1)
        });
        let reserved = self.unlocked(state, || self.backend.reserve(id, bytes, home.clone()));
        let entered = reserved.and_then(|addresses| {
            let entered = self.apply(state, &Input::Reserve { region: id, bytes, kind });
            entered.map(|_| addresses).inspect_err(|_| self.backend.release(id))
        });
        let addresses = entered.inspect_err(|_| state.regions.unused_ids.push(id))?;
        let region = Arc::new(Region { span: id.span(0, bytes), kind, home, addresses });
        state.regions.live.insert(id, region.clone());
        Ok(region)
    }

    /// Frees a buffer. After an error the device may still use its memory, which is kept for now.
    pub fn free(&self, region: &Arc<Region>, span: Span) -> Result<()> {
        self.backend.check_process()?;
        self.free_when_idle(&mut self.state.lock(), region, span)
    }

    pub(super) fn free_when_idle(
        &self,
        state: &mut Locked<'_>,
        region: &Arc<Region>,
        span: Span,
    ) -> Result<()> {
        if matches!(region.kind, RegionKind::AlwaysMapped(_)) {
            let idle = self.unlocked(state, || self.backend.wait_until_idle());
            state.or_later(idle, || Leftover::Buffer(region.clone(), span))?;
        }
        self.vacate(state, region, span)
    }

    fn vacate(&self, state: &mut Locked<'_>, region: &Arc<Region>, span: Span) -> Result<()> {
        let left = || Leftover::Buffer(region.clone(), span);
        let settled = self.settle_before_erasing(state, span);
        state.or_later(settled, left)?;
        state.watchers.remove(span);
        if !region.kind.has_host_pages() {
            let ended = self.apply(state, &Input::Unreserve(span.region()));
            state.or_later(ended, left)?;
            return self.release(state, region);
        }
        let vacant = state.regions.heap(region.kind).vacancy(span);
        let freed = self.apply(state, &Input::Free { span, vacant });
        let ready_at = state.or_later(freed, left)?;
        self.backend.forget_advice(span);
        if state.exposed {
            state.concealed_at = state.concealed_at.max(ready_at);
        }
        let heap = state.regions.heap(region.kind);
        heap.give_back(span, vacant);
        let usual = self.abilities.arena_bytes.next_multiple_of(self.page_bytes());
        if vacant == region.span && (heap.arenas > 1 || vacant.len() > usual) {
            heap.remove(vacant);
            heap.arenas -= 1;
            self.apply(state, &Input::Unreserve(span.region()))?;
            return self.release(state, region);
        }
        self.wake_mover(state);
        Ok(())
    }

    /// Where faults can happen, a step may run without waiting for kernels. That is harmless when
    /// it moves bytes, but not when it erases them, so the wait comes before the decision.
    pub(super) fn settle_before_erasing(&self, state: &mut Locked<'_>, span: Span) -> Result<()> {
        if self.abilities.faults && state.exposed {
            self.settle(state, span, true)?;
        } else if self.abilities.faults {
            let users = state.hazards.all(span);
            let erased = &mut state.users_of_erased;
            if erased.len() + users.len() > erased.capacity() {
                erased.retain(|fence| !fence.has_passed());
            }
            erased.extend(users);
        }
        Ok(())
    }

    /// Returns to the back end a region that the engine has given up.
    pub(super) fn release(&self, state: &mut Locked<'_>, region: &Arc<Region>) -> Result<()> {
        let id = region.span.region();
        let whole = id.span(0, region.span.len().next_multiple_of(self.page_bytes()));
        let idle = self.drain(state).and_then(|()| {
            let last_users = state.hazards.all(whole);
            self.unlocked(state, || wait_for(&last_users))
        });
        state.or_later(idle, || Leftover::Region(region.clone()))?;
        state.hazards.clear(whole);
        state.queue.forget_file(whole);
        state.regions.live.remove(&id);
        self.host_pages.lock().forget(id);
        self.unlocked(state, || {
            self.backend.release(id);
            Ok(())
        })?;
        state.regions.unused_ids.push(id);
        Ok(())
    }
}
