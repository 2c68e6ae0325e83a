//! The density rule of NVIDIA's driver: around each fault, take the largest aligned range of the
//! block that is already more than half occupied. The `tree` prefetcher and the lab's model share it.

use bitvec::slice::BitSlice;

/// The rule's parameters.
pub struct Density {
    /// The pages in a 64 KiB group, which comes in whole.
    pub group: usize,
    /// The percentage that a range's occupied pages must exceed.
    pub threshold: usize,
}

impl Density {
    /// The driver's own threshold.
    pub const DEFAULT_THRESHOLD: usize = 51;

    /// Marks in `chosen` the pages to have on the GPU after a batch of faults in one block.
    ///
    /// `occupied` has a bit for each page of the block, set if it is resident, and gains the faults'
    /// groups. Chosen ranges do not count as occupied until the next batch, so there is no cascade.
    pub fn choose(
        &self,
        occupied: &mut BitSlice<u64>,
        faults: impl Iterator<Item = usize> + Clone,
        chosen: &mut BitSlice<u64>,
    ) {
        let length = occupied.len();
        let around = |at: usize, size: usize| at / size * size..length.min((at / size + 1) * size);
        faults.clone().for_each(|at| occupied[around(at, self.group)].fill(true));

        for at in faults {
            let levels = (0..=length.next_power_of_two().ilog2()).rev();
            let dense = levels.map(|level| around(at, 1 << level)).find(|range| {
                occupied[range.clone()].count_ones() * 100 > range.len() * self.threshold
            });
            dense.into_iter().for_each(|range| chosen[range].fill(true));
        }
    }
}
