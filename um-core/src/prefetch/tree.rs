//! The density rule of NVIDIA's driver: a fault brings in its 64 KiB group, and the largest aligned
//! range around it, within its 2 MiB block, of which more than 51% is then present.
//!
//! The misses of one lease or fault form a batch. Ranges chosen in a batch do not count as present
//! for its other faults. Pages of 2 MiB or more leave nothing to prefetch.

use std::collections::VecDeque;

use bitvec::prelude::*;

use super::{Lookahead, Prefetcher};
use crate::density::Density;

const BLOCK_BYTES: u64 = 2 << 20;
const GROUP_BYTES: u64 = 64 << 10;
/// The driver's page. Smaller ones get blocks of as many pages, which keeps the work bounded.
const LEAST_PAGE_BYTES: u64 = 4 << 10;
const BATCH: usize = 256;

pub(super) struct Tree {
    /// Pages in a block and in a group.
    block: usize,
    group: usize,
    faults: VecDeque<u64>,
}

impl Default for Tree {
    fn default() -> Self {
        Self { block: 1, group: 1, faults: VecDeque::new() }
    }
}

impl Tree {
    /// The pages of one block that its faults bring in, given as offsets.
    fn choose(&self, faults: &[usize], resident: &BitSlice<u64>) -> BitVec<u64> {
        let density = Density { group: self.group, threshold: Density::DEFAULT_THRESHOLD };
        let mut chosen = BitVec::repeat(false, self.block);
        density.choose(&mut resident.to_bitvec(), faults.iter().copied(), &mut chosen);
        faults.iter().for_each(|&fault| chosen.set(fault, false));
        chosen
    }
}

impl Prefetcher for Tree {
    fn configure(&mut self, page_bytes: u64) {
        let pages_in = |bytes: u64| (bytes / page_bytes.max(LEAST_PAGE_BYTES)).next_power_of_two();
        (self.block, self.group) = (pages_in(BLOCK_BYTES) as usize, pages_in(GROUP_BYTES) as usize);
    }

    fn observe(&mut self, page: u64, missed: bool) {
        if missed && self.block > 1 {
            if self.faults.len() == BATCH {
                self.faults.pop_front();
            }
            self.faults.push_back(page);
        }
    }

    fn predict(&mut self, ahead: &mut dyn Lookahead) {
        let mut batch = Vec::from_iter(self.faults.drain(..));
        batch.sort_unstable();
        let block = self.block as u64;
        for faults in batch.chunk_by(|a, b| a / block == b / block) {
            let base = faults[0] / block * block;
            let resident: BitVec<u64> = (0..block).map(|at| ahead.is_resident(base + at)).collect();
            let offsets = Vec::from_iter(faults.iter().map(|fault| (fault - base) as usize));
            // Resident pages go unnamed: the driver does nothing to keep them.
            for at in self.choose(&offsets, &resident).iter_ones().filter(|&at| !resident[at]) {
                if !ahead.expect(base + at as u64) {
                    return;
                }
            }
        }
    }

    fn reach(&self) -> usize {
        self.block
    }
}
