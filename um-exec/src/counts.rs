//! The statistics in the JSON of `um exec` and `um run`.

use serde::Serialize;
use um::Stats;

/// The fields of `stats`. Each is the [`Stats`] field of its name.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct Counts {
    pub requests: u64,
    pub faults: u64,
    pub prefetches: u64,
    pub prefetches_wasted: u64,
    pub in_place_maps: u64,
    pub evictions: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
    pub peak_resident_bytes: u64,
}

impl From<Stats> for Counts {
    fn from(stats: Stats) -> Self {
        Self {
            requests: stats.requests,
            faults: stats.faults,
            prefetches: stats.prefetches,
            prefetches_wasted: stats.prefetches_wasted,
            in_place_maps: stats.in_place_maps,
            evictions: stats.evictions,
            bytes_to_device: stats.bytes_to_device,
            bytes_to_host: stats.bytes_to_host,
            peak_resident_bytes: stats.peak_resident_bytes,
        }
    }
}
