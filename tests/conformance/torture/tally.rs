//! How much of each feature a run has used, so that one which tests nothing does not pass.

use std::fmt;

use um::Stats;

use crate::harness::*;

#[derive(Default)]
pub(super) struct Tally {
    pub rounds: u64,
    evictions: u64,
    packs: u64,
    unpacks: u64,
    bytes_to_disk: u64,
    bytes_from_disk: u64,
    by_index: u64,
    file_checks: u64,
    /// The rounds that used all of those.
    full_rounds: u64,
}

impl Tally {
    pub fn add(&mut self, stats: &Stats, by_index: u64, file_checks: u64) {
        let counts = [
            (&mut self.evictions, stats.evictions),
            (&mut self.packs, stats.packs),
            (&mut self.unpacks, stats.unpacks),
            (&mut self.bytes_to_disk, stats.bytes_to_disk),
            (&mut self.bytes_from_disk, stats.bytes_from_disk),
            (&mut self.by_index, by_index),
            (&mut self.file_checks, file_checks),
        ];
        self.rounds += 1;
        self.full_rounds += u64::from(counts.iter().all(|(_, count)| *count > 0));
        counts.into_iter().for_each(|(sum, count)| *sum += count);
    }

    /// Whether it has used every feature of the target.
    pub fn covers(&self, rig: &Rig) -> bool {
        self.evictions.min(self.by_index) > 0
            && (!rig.has(needs::EXACT) || self.bytes_from_disk.min(self.file_checks) > 0)
            && (!rig.has(needs::PACKS) || self.full_rounds > 0)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rounds, evictions, packs, unpacks, by_index, file_checks, full_rounds, .. } =
            self;
        let [written, read] = [self.bytes_to_disk, self.bytes_from_disk].map(um::format_size);
        write!(
            out,
            "{evictions} evictions, {packs} packs, {unpacks} unpacks, {written} to disk and {read} \
             back, {by_index} uses by index, {file_checks} checks of writable files; \
             {full_rounds} of {rounds} rounds had all of these"
        )
    }
}
