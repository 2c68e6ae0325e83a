//! The frames that coming outputs will need, by the launch that will need them.
//!
//! A claim names no page, since an output's address is known only when it is allocated.

use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Claims {
    by_launch: BTreeMap<u64, usize>,
    /// The launch that was last asked about, and the claims up to it.
    horizon: u64,
    within: usize,
}

impl Claims {
    pub fn add(&mut self, due: u64) {
        *self.by_launch.entry(due).or_default() += 1;
        self.within += usize::from(due <= self.horizon);
    }

    /// Drops the claims of the launches up to `now`.
    pub fn expire(&mut self, now: u64) {
        while let Some(first) = self.by_launch.first_entry().filter(|first| *first.key() <= now) {
            let (due, count) = first.remove_entry();
            self.within -= if due <= self.horizon { count } else { 0 };
        }
    }

    /// How many are due by this launch. The work follows the distance from the last one asked for.
    pub fn up_to(&mut self, launch: u64) -> usize {
        let between = self.horizon.min(launch) + 1..self.horizon.max(launch) + 1;
        let count: usize = self.by_launch.range(between).map(|(_, count)| count).sum();
        self.within = if launch > self.horizon { self.within + count } else { self.within - count };
        self.horizon = launch;
        self.within
    }
}
