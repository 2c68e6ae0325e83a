//! The statistics in the JSON of `um exec` and `um run`.

use serde::Serialize;
use um::{Stats, Waits};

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
    pub bytes_to_disk: u64,
    pub bytes_from_disk: u64,
    pub peak_resident_bytes: u64,
    pub packs: u64,
    pub unpacks: u64,
    pub bytes_saved_on_link: u64,
    pub bytes_saved_on_device: u64,
    pub bytes_saved_on_host: u64,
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
            bytes_to_disk: stats.bytes_to_disk,
            bytes_from_disk: stats.bytes_from_disk,
            peak_resident_bytes: stats.peak_resident_bytes,
            packs: stats.packs,
            unpacks: stats.unpacks,
            bytes_saved_on_link: stats.bytes_saved_on_link,
            bytes_saved_on_device: stats.bytes_saved_on_device,
            bytes_saved_on_host: stats.bytes_saved_on_host,
        }
    }
}

/// The fields of `waits`, which are those of [`Waits`]. Unlike the counts, they differ from run to run.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct Waited {
    pub host_seconds: f64,
    pub device_seconds: f64,
}

impl From<Waits> for Waited {
    fn from(waits: Waits) -> Self {
        Self { host_seconds: waits.host.as_secs_f64(), device_seconds: waits.device.as_secs_f64() }
    }
}
