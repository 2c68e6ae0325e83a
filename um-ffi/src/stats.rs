//! Statistics of managers and buffers.

use crate::args::{Growing, filling};
use crate::manager::{MANAGERS, ManagerHandle};
use crate::registry::{self, BufferHandle};
use crate::status::Status;

/// Counters since a manager or a buffer was made. Those marked (M) are 0 for a buffer.
#[repr(C)]
pub struct Stats {
    /// `sizeof(um_stats)`.
    size: usize,
    /// Pages that a device asked for, by lease or by fault. (M)
    requests: u64,
    /// Requests that had to give the page a frame. A prefetched page is not one.
    faults: u64,
    /// Faults by host code on a unified address. (M)
    host_faults: u64,
    /// Pages that lost their frame, clean ones too. Freeing and discarding are not counted.
    evictions: u64,
    /// Pages fetched ahead of a request.
    prefetches: u64,
    /// Prefetched pages that were then requested. (M)
    prefetches_used: u64,
    /// Prefetched pages that left unused. (M)
    prefetches_wasted: u64,
    /// Times that a page was mapped from host memory. What kernels then read is not counted.
    in_place_maps: u64,
    /// Copied from the host. Zero-filling copies none.
    bytes_to_device: u64,
    /// Copied from a device.
    bytes_to_host: u64,
    /// Copied straight from one device to another.
    bytes_between_devices: u64,
    /// The size of the pages that have a frame now, over all devices.
    resident_bytes: u64,
    /// The most device memory held at once, spare frames included. (M)
    peak_resident_bytes: u64,
    /// Host pages held now, spare ones included, and views of files. (M)
    host_bytes: u64,
    /// Host memory pinned now for files. (M)
    pinned_bytes: u64,
    /// Hints dropped because the platform lacks them. (M)
    ignored_hints: u64,
    /// Nanoseconds that calls were held up for pages, summed over threads. It differs from run to
    /// run, as does the next. (M)
    host_wait_ns: u64,
    /// Nanoseconds that streams stood still until copies had ended, summed over streams. (M)
    device_wait_ns: u64,
    /// Written to the spill file and to writable files. (M)
    bytes_to_disk: u64,
    /// Read back from them. (M)
    bytes_from_disk: u64,
    /// Times that a page was packed. (M)
    packs: u64,
    /// Times that bytes of a page were unpacked. (M)
    unpacks: u64,
    /// How many fewer bytes have crossed the link because they were packed. (M)
    bytes_saved_on_link: u64,
    /// How much more data is on the device now because it is packed. (M)
    bytes_saved_on_device: u64,
    /// How much less host memory is held now because pages are packed. (M)
    bytes_saved_on_host: u64,
}

// SAFETY: every field is a number of one word.
unsafe impl Growing for Stats {
    const NAME: &str = "um_stats";
    const FIRST_SIZE: usize = 136;
}

impl From<um::Stats> for Stats {
    fn from(stats: um::Stats) -> Self {
        Self {
            size: 0,
            requests: stats.requests,
            faults: stats.faults,
            host_faults: stats.host_faults,
            evictions: stats.evictions,
            prefetches: stats.prefetches,
            prefetches_used: stats.prefetches_used,
            prefetches_wasted: stats.prefetches_wasted,
            in_place_maps: stats.in_place_maps,
            bytes_to_device: stats.bytes_to_device,
            bytes_to_host: stats.bytes_to_host,
            bytes_between_devices: stats.bytes_between_devices,
            resident_bytes: stats.resident_bytes,
            peak_resident_bytes: stats.peak_resident_bytes,
            host_bytes: stats.host_bytes,
            pinned_bytes: stats.pinned_bytes,
            ignored_hints: stats.ignored_hints,
            host_wait_ns: 0,
            device_wait_ns: 0,
            bytes_to_disk: stats.bytes_to_disk,
            bytes_from_disk: stats.bytes_from_disk,
            packs: stats.packs,
            unpacks: stats.unpacks,
            bytes_saved_on_link: stats.bytes_saved_on_link,
            bytes_saved_on_device: stats.bytes_saved_on_device,
            bytes_saved_on_host: stats.bytes_saved_on_host,
        }
    }
}

/// Fills `stats`, whose `size` the caller has set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_manager_stats(
    manager: *mut ManagerHandle,
    stats: *mut Stats,
) -> Status {
    let read = || {
        let manager = MANAGERS.get(manager)?;
        let waits = manager.waits();
        Ok(Stats {
            host_wait_ns: waits.host.as_nanos() as u64,
            device_wait_ns: waits.device.as_nanos() as u64,
            ..manager.stats().into()
        })
    };
    // SAFETY: the header's contract.
    unsafe { filling(stats, read) }
}

/// The same for one buffer. A page that small buffers share counts for each of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_buffer_stats(buffer: *mut BufferHandle, stats: *mut Stats) -> Status {
    // SAFETY: the header's contract.
    unsafe { filling(stats, || Ok(registry::get(buffer)?.bytes.stats().into())) }
}
