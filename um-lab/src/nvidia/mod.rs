//! A model of how NVIDIA's driver pages managed memory, after its open kernel modules.
//!
//! It is no [`Policy`](um_core::policy::Policy), because more than the victim differs: memory is
//! charged and evicted in 2 MiB blocks, a hit refreshes nothing, and an evicted page is copied back
//! whether it was written or not. Thrashing between host and device, read duplication and access
//! counters are not modelled.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bitvec::BitArr;
use lru::LruCache;
use rustc_hash::FxBuildHasher;
use um_core::density::Density;

use crate::cost::{CostModel, Work};
use crate::outcome::Counts;
use crate::report::PageMap;
use crate::script::Effect;

const BLOCK_BYTES: u64 = 2 << 20;
const GROUP_BYTES: u64 = 64 << 10;
/// The pages in a block at the driver's own page size, 4 KiB. Smaller pages make smaller blocks.
const MAX_BLOCK_PAGES: usize = 512;
/// The most faults that the driver takes from the GPU at once.
const BATCH_FAULTS: usize = 256;

/// Some of the pages of a block.
type Mask = BitArr!(for MAX_BLOCK_PAGES, in u64);

#[derive(Default)]
struct Block {
    resident: Mask,
    /// Prefetched and not yet requested.
    unused: Mask,
}

/// A range of pages that a program allocated. Outside any, every page holds data on the host.
#[derive(Clone, Copy)]
struct Allocation {
    end: u64,
    /// Whether its pages hold nothing until they are first touched.
    blank: bool,
}

pub(crate) struct Driver<'a> {
    page_bytes: u64,
    block_pages: u64,
    /// How many blocks fit.
    chunks: u64,
    density: Option<Density>,
    /// The blocks on the GPU, in the order in which a page last moved into them.
    blocks: LruCache<u64, Block, FxBuildHasher>,
    /// By first page.
    allocations: BTreeMap<u64, Allocation>,
    /// The pages of blank allocations that hold data.
    touched: BTreeSet<u64>,
    /// The blocks whose preferred location is the GPU. Advice replaces any that it overlaps.
    preferred: Vec<Range<u64>>,
    batch: Vec<u64>,
    counts: Counts,
    work: Work,
    map: Option<&'a mut PageMap>,
}

impl<'a> Driver<'a> {
    /// Under a budget of less than a block, blocks shrink, so that the budget holds.
    pub fn new(
        capacity: u64,
        page_bytes: u64,
        prefetch: bool,
        map: Option<&'a mut PageMap>,
    ) -> Self {
        let most = (1 << capacity.ilog2()).min(MAX_BLOCK_PAGES as u64);
        let block_pages = (BLOCK_BYTES / page_bytes).clamp(1, most);
        let group = (GROUP_BYTES / page_bytes).clamp(1, block_pages) as usize;
        Self {
            page_bytes,
            block_pages,
            chunks: capacity / block_pages,
            density: prefetch.then_some(Density { group, threshold: Density::DEFAULT_THRESHOLD }),
            blocks: LruCache::unbounded_with_hasher(FxBuildHasher),
            allocations: BTreeMap::new(),
            touched: BTreeSet::new(),
            preferred: Vec::new(),
            batch: Vec::new(),
            counts: Counts::default(),
            work: Work::default(),
            map,
        }
    }

    /// The GPU uses a page; if `joined`, at the same time as the one before.
    pub fn request(&mut self, page: u64, joined: bool) {
        if !joined || self.batch.len() == BATCH_FAULTS {
            self.serve();
        }
        self.counts.requests += 1;
        let at = (page % self.block_pages) as usize;
        let block =
            self.blocks.peek_mut(&(page / self.block_pages)).filter(|block| block.resident[at]);
        let missed = match block {
            Some(block) => {
                self.counts.prefetches_used += u64::from(block.unused.replace(at, false));
                false
            }
            None => !self.batch.contains(&page),
        };
        if missed {
            self.counts.misses += 1;
            self.batch.push(page);
        }
        if let Some(map) = &mut self.map {
            map.request(page, missed);
        }
    }

    /// Follows a recorded program as if it had used managed memory on one GPU. The pages of one
    /// call fault together.
    pub fn apply(&mut self, effect: Effect, pages: Range<u64>) {
        self.serve();
        let blocks = pages.start / self.block_pages..pages.end.div_ceil(self.block_pages);
        match effect {
            Effect::Reserve { blank } => {
                self.allocations.insert(pages.start, Allocation { end: pages.end, blank });
            }
            Effect::Allocate => {}
            Effect::Request(_) => pages.for_each(|page| self.request(page, true)),
            Effect::Fetch => {
                for number in blocks {
                    self.serve_block(number, self.mask(number, &pages), false);
                }
            }
            Effect::Prefer(set) => {
                self.preferred
                    .retain(|range| range.end <= blocks.start || blocks.end <= range.start);
                self.preferred.extend(set.then_some(blocks));
            }
            Effect::Host => {
                self.take_away(&pages, true);
                self.touched.extend(pages);
            }
            Effect::Leave => self.take_away(&pages, true),
            Effect::End => {
                self.take_away(&pages, false);
                let ended: Vec<u64> = self.touched.range(pages).copied().collect();
                ended.iter().for_each(|page| _ = self.touched.remove(page));
            }
        }
    }

    /// The pages of a block that lie in a range.
    fn mask(&self, number: u64, pages: &Range<u64>) -> Mask {
        let within =
            |page: u64| page.saturating_sub(number * self.block_pages).min(self.block_pages);
        let mut mask = Mask::ZERO;
        mask[within(pages.start) as usize..within(pages.end) as usize].fill(true);
        mask
    }

    /// Takes pages off the GPU, with their data if `keep`.
    fn take_away(&mut self, pages: &Range<u64>, keep: bool) {
        let range = pages.start / self.block_pages..pages.end.div_ceil(self.block_pages);
        let numbers: Vec<u64> = if range.end - range.start <= self.blocks.len() as u64 {
            range.collect()
        } else {
            self.blocks.iter().map(|(number, _)| *number).filter(|n| range.contains(n)).collect()
        };
        for number in numbers {
            let mask = self.mask(number, pages);
            let Some(block) = self.blocks.peek_mut(&number) else { continue };
            let leaving = block.resident & mask;
            self.counts.prefetches_wasted += (block.unused & mask).count_ones() as u64;
            block.resident &= !mask;
            block.unused &= !mask;
            if block.resident.not_any() {
                self.blocks.pop(&number);
            }
            if keep {
                self.work.bytes_to_host = self.charge(leaving, self.work.bytes_to_host);
            }
        }
    }

    /// Serves the waiting faults, block by block in the order of their addresses.
    fn serve(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        batch.sort_unstable();
        // A larger page than the driver's own takes a fault for each of those.
        let faults =
            batch.len() as u64 * self.page_bytes.div_ceil(BLOCK_BYTES / MAX_BLOCK_PAGES as u64);
        self.work.faults += faults.div_ceil(BATCH_FAULTS as u64);
        let block_pages = self.block_pages;
        for faults in batch.chunk_by(|a, b| a / block_pages == b / block_pages) {
            let mut faulted = Mask::ZERO;
            faults.iter().for_each(|page| faulted.set((page % block_pages) as usize, true));
            self.serve_block(faults[0] / block_pages, faulted, true);
        }
        batch.clear();
        self.batch = batch;
    }

    /// Brings pages into a block, for faults (`demand`) or for an explicit prefetch.
    fn serve_block(&mut self, number: u64, faulted: Mask, demand: bool) {
        let first = number * self.block_pages;
        let known = self.allocations.range(..=first).next_back().map(|(_, allocation)| *allocation);
        let known = known.filter(|allocation| allocation.end > first);
        let length =
            known.map_or(u64::MAX, |known| known.end - first).min(self.block_pages) as usize;
        let blank = known.is_some_and(|allocation| allocation.blank);
        let holds_data = |at: usize| !blank || self.touched.contains(&(first + at as u64));

        let resident = self.blocks.peek(&number).map_or(Mask::ZERO, |block| block.resident);
        let mut incoming = faulted & !resident;
        if let Some(density) = self.density.as_ref().filter(|_| demand) {
            if !(0..length).any(holds_data)
                && self.preferred.iter().any(|blocks| blocks.contains(&number))
            {
                incoming[..length].fill(true);
            } else {
                let (mut occupied, mut chosen) = (resident, Mask::ZERO);
                density.choose(&mut occupied[..length], faulted[..length].iter_ones(), &mut chosen);
                incoming |= chosen & !resident;
            }
        }
        let mut copied = Mask::ZERO;
        incoming.iter_ones().for_each(|at| copied.set(at, holds_data(at)));
        self.work.bytes_to_device = self.charge(copied, self.work.bytes_to_device);
        if blank {
            self.touched.extend(incoming.iter_ones().map(|at| first + at as u64));
        }

        if !self.blocks.contains(&number) && self.blocks.len() as u64 >= self.chunks {
            self.evict();
        }
        let block = self.blocks.get_or_insert_mut(number, Block::default);
        block.resident |= incoming;
        let ahead = if demand { incoming & !faulted } else { incoming };
        block.unused |= ahead;
        self.counts.prefetches += ahead.count_ones() as u64;
    }

    fn evict(&mut self) {
        let Some((number, block)) = self.blocks.pop_lru() else { return };
        self.counts.evictions += block.resident.count_ones() as u64;
        self.counts.prefetches_wasted += block.unused.count_ones() as u64;
        self.work.bytes_to_host = self.charge(block.resident, self.work.bytes_to_host);
        if let Some(map) = &mut self.map {
            block
                .resident
                .iter_ones()
                .for_each(|at| map.evict(number * self.block_pages + at as u64));
        }
    }

    /// Counts a copy for each run of adjacent pages, and returns `total` with their bytes added.
    fn charge(&mut self, pages: Mask, total: u64) -> u64 {
        let starts = pages.iter_ones().filter(|at| *at == 0 || !pages[at - 1]);
        self.work.copies += starts.count() as u64;
        total.saturating_add(pages.count_ones() as u64 * self.page_bytes)
    }

    /// Starts the counts again if they have reached `requests`, and says whether they had.
    pub fn end_warm_up(&mut self, requests: u64) -> bool {
        let reached = self.counts.requests >= requests;
        if reached {
            self.serve();
            (self.counts, self.work) = Default::default();
        }
        reached
    }

    pub fn finish(mut self, cost: &CostModel) -> Counts {
        self.serve();
        self.work.computed_bytes = self.counts.requests as f64 * self.page_bytes as f64;
        self.counts.with_serial(&self.work, cost)
    }
}
