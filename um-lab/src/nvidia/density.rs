//! The driver's density prefetcher: around each fault, take the largest aligned range of the block
//! that is already more than half occupied.

use super::Mask;

pub(super) struct Density {
    /// The pages in a 64 KiB group, which comes in whole.
    pub group: usize,
    /// The percentage that a range's occupied pages must exceed.
    pub threshold: usize,
}

impl Density {
    pub const DEFAULT_THRESHOLD: usize = 51;

    /// The pages to have on the GPU after a batch of faults in a block of `length` pages.
    ///
    /// Chosen ranges do not count as occupied until the next batch, so there is no cascade.
    pub fn choose(&self, resident: Mask, faulted: Mask, length: usize) -> Mask {
        let around = |at: usize, size: usize| at / size * size..length.min((at / size + 1) * size);
        let faults = || faulted[..length].iter_ones();
        let mut occupied = resident;
        faults().for_each(|at| occupied[around(at, self.group)].fill(true));

        let mut chosen = Mask::ZERO;
        for at in faults() {
            let levels = (0..=length.next_power_of_two().ilog2()).rev();
            let dense = levels.map(|level| around(at, 1 << level)).find(|range| {
                occupied[range.clone()].count_ones() * 100 > range.len() * self.threshold
            });
            dense.into_iter().for_each(|range| chosen[range].fill(true));
        }
        chosen
    }
}
