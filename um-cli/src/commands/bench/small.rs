//! The fixed costs of the manager: a lease, an allocation, and the memory of many small buffers.

use std::hint::black_box;
use std::time::Instant;

use um::{ManagedBuffer, Manager, Result};

use super::report::Figures;
use crate::device::Device;
use crate::harness::{Job, check_total};
use crate::workloads::sweep::Sweep;

const SMALL_WORDS: usize = 1024;
const SMALL_BYTES: u64 = 4 * SMALL_WORDS as u64;

/// The median over batches of the time of one call, after a batch to warm up.
fn latency(mut call: impl FnMut(usize) -> Result<()>) -> Result<Figures> {
    const CALLS: usize = 1000;
    let mut batch = |_| {
        let started = Instant::now();
        (0..CALLS).try_for_each(&mut call)?;
        Ok(started.elapsed().as_secs_f64() / CALLS as f64)
    };
    batch(0)?;
    let mut seconds: Vec<f64> = (0..11).map(batch).collect::<Result<_>>()?;
    seconds.sort_by(f64::total_cmp);
    Ok(Figures::Latency { seconds: seconds[seconds.len() / 2] })
}

/// Leases and releases resident pages in turn, one at a time.
pub fn lease(manager: Manager) -> Result<Figures> {
    let (page, stream) = (manager.page_size() as usize, manager.stream()?);
    let pages = (manager.budget(stream.device())? as usize / page / 2).clamp(1, 16);
    let mut buffer = manager.alloc::<u8>(pages * page)?;
    buffer.lease_overwrite(.., &stream)?.release()?;
    manager.synchronize()?;
    latency(|call| buffer.lease(call % pages * page..(call % pages + 1) * page, &stream)?.release())
}

pub fn allocate(manager: Manager) -> Result<Figures> {
    latency(|_| manager.alloc::<u32>(SMALL_WORDS).map(|buffer| drop(black_box(buffer))))
}

/// Fills many small buffers on the host and sums each in a kernel. The figure is for whichever
/// side holds more.
pub fn overhead(manager: Manager) -> Result<Figures> {
    let device = Device::new(&manager)?;
    let count = (manager.budget(device.stream().device())? / 2 / SMALL_BYTES).min(100_000);
    let make = |index| manager.alloc_from_slice(&[index as u32; SMALL_WORDS]);
    let buffers: Vec<ManagedBuffer<u32>> = (0..count).map(make).collect::<Result<_>>()?;
    let host_bytes = manager.stats().host_bytes;

    let mut job = Sweep::new(&device, 0)?;
    for buffer in &buffers {
        let lease = buffer.lease(.., device.stream())?;
        // SAFETY: the lease covers the piece, and is for the job's stream.
        unsafe { job.launch(lease.as_ptr() as u64, 0..SMALL_BYTES as usize) }?;
    }
    check_total(job.total()?, (0..count).sum::<u64>() * SMALL_WORDS as u64)?;
    let (data_bytes, device_bytes) = (count * SMALL_BYTES, manager.stats().peak_resident_bytes);
    let held_over_data = device_bytes.max(host_bytes) as f64 / data_bytes as f64;
    Ok(Figures::Overhead { data_bytes, device_bytes, host_bytes, held_over_data })
}
