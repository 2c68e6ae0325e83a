//! The regions that exist, and which stretches of the arenas among them are free.
//!
//! Ordinary buffers come from arenas, so that allocating and freeing them usually calls no driver.
//! A file or adopted memory has a region to itself. This is bookkeeping only: it calls nothing.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::heap::Heap;
use crate::backend::{Addresses, Home, RegionId, Span};
use crate::engine::RegionKind;

/// Every buffer starts at a multiple of this, as CUDA's own allocations do.
pub(crate) const ALIGNMENT: u64 = 256;

pub(crate) struct Region {
    pub span: Span,
    pub kind: RegionKind,
    pub home: Home,
    pub addresses: Addresses,
}

pub(super) struct Allocator {
    page_bytes: u64,
    arena_bytes: u64,
    live: FxHashMap<RegionId, Arc<Region>>,
    /// By kind and size class.
    heaps: FxHashMap<(RegionKind, u32), Heap>,
    /// The size class of each arena.
    classes: FxHashMap<RegionId, u32>,
    unused_ids: Vec<RegionId>,
    next_id: u32,
}

impl Allocator {
    pub fn new(page_bytes: u64, arena_bytes: u64) -> Self {
        let (live, heaps, classes, unused_ids, next_id) = Default::default();
        let arena_bytes = arena_bytes.next_multiple_of(page_bytes);
        Self { page_bytes, arena_bytes, live, heaps, classes, unused_ids, next_id }
    }

    pub fn region(&self, id: RegionId) -> Option<&Arc<Region>> {
        self.live.get(&id)
    }

    pub fn kind_of(&self, span: Span) -> Option<RegionKind> {
        self.region(span.region()).map(|region| region.kind)
    }

    pub fn is_always_mapped(&self, span: Span) -> bool {
        matches!(self.kind_of(span), Some(RegionKind::AlwaysMapped(_)))
    }

    pub fn regions(&self) -> impl Iterator<Item = RegionId> {
        self.live.keys().copied()
    }

    /// A number for a region that is about to be added.
    pub fn take_id(&mut self) -> RegionId {
        self.unused_ids.pop().unwrap_or_else(|| {
            self.next_id += 1;
            RegionId(self.next_id - 1)
        })
    }

    /// Takes back a number that the back end does not know, or no longer knows.
    pub fn return_id(&mut self, id: RegionId) {
        self.unused_ids.push(id);
    }

    pub fn add_region(&mut self, region: Region) -> Arc<Region> {
        let region = Arc::new(region);
        self.live.insert(region.span.region(), region.clone());
        region
    }

    pub fn remove_region(&mut self, id: RegionId) {
        self.live.remove(&id);
        self.classes.remove(&id);
    }

    /// What a buffer of this size takes of an arena.
    pub fn footprint(&self, bytes: u64, kind: RegionKind) -> u64 {
        let unit = if kind == RegionKind::Paged { self.page_bytes } else { ALIGNMENT };
        bytes.max(1).next_multiple_of(unit)
    }

    /// The size of a new arena that must hold `bytes`.
    pub fn arena_size(&self, bytes: u64) -> u64 {
        bytes.max(self.arena_bytes).next_multiple_of(self.page_bytes)
    }

    /// Small buffers share pages only with those within a factor of 16 in size. Otherwise tiny ones
    /// that outlive their large neighbours would each keep a frame.
    fn class(&self, bytes: u64, kind: RegionKind) -> u32 {
        if kind == RegionKind::SmallBuffers {
            (self.page_bytes / bytes).max(1).ilog2() / 4
        } else {
            0
        }
    }

    /// Adds an arena for buffers like one of this size.
    pub fn add_arena(&mut self, arena: &Region, bytes: u64) {
        self.classes.insert(arena.span.region(), self.class(bytes, arena.kind));
        let heap = self.heap(arena);
        heap.insert(arena.span);
        heap.arenas += 1;
    }

    pub fn take(&mut self, bytes: u64, kind: RegionKind) -> Option<(Arc<Region>, Span)> {
        let span = self.heaps.get_mut(&(kind, self.class(bytes, kind)))?.take(bytes)?;
        Some((self.live[&span.region()].clone(), span))
    }

    /// The free stretch that a buffer would be part of, were it given back.
    pub fn vacancy(&mut self, arena: &Region, span: Span) -> Span {
        self.heap(arena).vacancy(span)
    }

    /// Frees a buffer. Its arena is kept even if that leaves it empty, since releasing it would wait.
    pub fn give_back(&mut self, arena: &Region, span: Span, vacant: Span) {
        self.heap(arena).give_back(span, vacant);
    }

    /// Takes out an empty arena that is an extra one, or larger than usual.
    pub fn take_unwanted(&mut self) -> Option<Arc<Region>> {
        let is_unwanted = |arena: &&Arc<Region>| {
            let class = self.classes.get(&arena.span.region());
            class.and_then(|class| self.heaps.get(&(arena.kind, *class))).is_some_and(|heap| {
                heap.is_free(arena.span) && (heap.arenas > 1 || arena.span.len() > self.arena_bytes)
            })
        };
        let arena = self.live.values().filter(is_unwanted).min_by_key(|arena| arena.span)?.clone();
        let heap = self.heap(&arena);
        heap.remove(arena.span);
        heap.arenas -= 1;
        Some(arena)
    }

    fn heap(&mut self, arena: &Region) -> &mut Heap {
        self.heaps.entry((arena.kind, self.classes[&arena.span.region()])).or_default()
    }
}
