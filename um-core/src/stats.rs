//! What a manager has done: counters, and the events that they count.

use std::time::Duration;

use crate::Device;

/// Counters since the manager, or the buffer, was made. They depend only on the order of calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Pages that a device asked for, by lease or by fault. Not kept for each buffer.
    pub requests: u64,
    /// Demand misses: requests that had to give the page a frame. A prefetched page is no miss.
    pub faults: u64,
    /// Faults by host code on the unified address. Not kept for each buffer.
    pub host_faults: u64,
    /// Pages that lost their frame, clean ones too. Freeing and discarding are not counted.
    pub evictions: u64,
    /// Pages fetched ahead of a request, by the prefetcher or on demand of the program.
    pub prefetches: u64,
    /// Prefetched pages that were then requested. Not kept for each buffer.
    pub prefetches_used: u64,
    /// Prefetched pages that left unused. Not kept for each buffer.
    pub prefetches_wasted: u64,
    /// Times that a page was mapped from host memory. What kernels then read is not counted.
    pub in_place_maps: u64,
    /// Bytes copied from the host to a device. Zero-filling copies none.
    pub bytes_to_device: u64,
    /// Bytes copied from a device to the host.
    pub bytes_to_host: u64,
    /// Bytes copied straight from one device to another.
    pub bytes_between_devices: u64,
    /// Bytes written to the spill file and to writable files. Not kept for each buffer.
    pub bytes_to_disk: u64,
    /// Bytes read back from them. Not kept for each buffer.
    pub bytes_from_disk: u64,
    /// The size of the pages that have a frame now, over all devices.
    pub resident_bytes: u64,
    /// The most device memory held at once, spare frames included. Not kept for each buffer.
    pub peak_resident_bytes: u64,
    /// Host pages held now, spare ones included, and views of files. Not kept for each buffer, or
    /// in replay.
    pub host_bytes: u64,
    /// Host memory pinned now for files and adopted memory. Not kept for each buffer, or in replay.
    pub pinned_bytes: u64,
    /// Wrong answers and panics of the policy or the prefetcher. Not kept for each buffer.
    pub policy_errors: u64,
    /// Hints dropped because the platform lacks them. Not kept for each buffer, or in replay.
    pub ignored_hints: u64,
    /// Times that a page was packed. Not kept for each buffer.
    pub packs: u64,
    /// Times that bytes of a page were unpacked. Not kept for each buffer.
    pub unpacks: u64,
    /// How many fewer bytes have crossed the link because they were packed. Not kept for each buffer.
    pub bytes_saved_on_link: u64,
    /// How much more data is on the device now because it is packed. Not kept for each buffer.
    pub bytes_saved_on_device: u64,
    /// How much less host memory is held now because pages are packed. Not kept for each buffer.
    pub bytes_saved_on_host: u64,
}

/// The time that a manager's users have spent waiting for pages. Unlike [`Stats`], it differs from
/// run to run. The two can overlap, so their sum means nothing.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Waits {
    /// The time that calls and faults were held up, summed over threads: while memory was made and
    /// pages were moved, and while the kernels that those moves or a view must follow were running.
    pub host: Duration,
    /// The time that streams stood still until copies had ended, summed over streams. A stall counts
    /// once it is over. It is 0 on `sim`, where the host waits instead.
    pub device: Duration,
}

/// What an [`Event`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// A page got a frame on demand.
    Fault,
    /// A page got a frame ahead of demand.
    Prefetch,
    /// A page lost its frame.
    Evict,
    /// A page was mapped from host memory.
    InPlace,
    /// Bytes were copied from the host.
    CopyToDevice,
    /// Bytes were copied to the host.
    CopyToHost,
    /// Bytes were copied from another device.
    CopyBetweenDevices,
}

/// One decision of the engine. The work that it causes may still be under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The device concerned; for a copy between devices, the destination.
    pub device: Device,
    /// The first byte. From a manager it is an address on that device; in replay, the engine's.
    pub address: u64,
    /// The size of the page or of the copy.
    pub bytes: u64,
}

impl Stats {
    pub(crate) fn count(&mut self, kind: EventKind, bytes: u64) {
        match kind {
            EventKind::Fault => self.faults += 1,
            EventKind::Prefetch => self.prefetches += 1,
            EventKind::Evict => self.evictions += 1,
            EventKind::InPlace => self.in_place_maps += 1,
            EventKind::CopyToDevice => self.bytes_to_device += bytes,
            EventKind::CopyToHost => self.bytes_to_host += bytes,
            EventKind::CopyBetweenDevices => self.bytes_between_devices += bytes,
        }
    }
}
