//! The rates and fixed costs that floors are made of, measured with no manager involved. On the
//! simulator every copy is `memcpy`.

use std::hint::black_box;
use std::time::Instant;

use cudarc::driver::sys;
use serde::Serialize;
use um::Result;

use super::baselines::{Copier, PIECE_BYTES, pieces};
use super::host::HostData;
use crate::device::{Device, Driver, Gpu, Scratch};
use crate::harness::Job;
use crate::workloads::sweep::Sweep;

/// How many small operations are timed together.
const SMALL: usize = 200;

/// Rates in bytes a second. `um replay --calibration` reads these fields.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Link {
    pub to_device: f64,
    pub to_host: f64,
    /// The sum of both directions, when they run at once.
    pub both_ways: f64,
    pub in_place: f64,
    pub device: f64,
    pub copy_seconds: f64,
    pub remap_seconds: f64,
    pub launch_seconds: f64,
}

/// The least time of several runs, which makes floors as hard to meet as they can be.
fn fastest(device: &Device, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut least = f64::INFINITY;
    for _ in 0..4 {
        let started = Instant::now();
        work()?;
        match device.gpu() {
            Some(gpu) => gpu.context().synchronize().or_fail("wait for the GPU")?,
            None => device.stream().synchronize()?,
        }
        least = least.min(started.elapsed().as_secs_f64());
    }
    Ok(least)
}

impl Link {
    /// Uses the first `bytes` of `host`, and leaves them as they were.
    pub fn measure(device: &Device, host: &mut HostData, bytes: usize) -> Result<Self> {
        let mut resident = Scratch::<u8>::new(device, bytes)?;
        resident.write(host.first(bytes)?)?;
        let mut job = Sweep::new(device, 0)?;
        let mut sweeps = |address, bytes, count: usize| -> Result<f64> {
            // SAFETY: both addresses hold at least `bytes`, and outlive the timed work.
            let mut sweep = |_| unsafe { job.launch(address, 0..bytes) };
            Ok(fastest(device, || (0..count).try_for_each(&mut sweep))? / count as f64)
        };
        let mut link = Self {
            device: bytes as f64 / sweeps(resident.address(), bytes, 4)?,
            in_place: bytes as f64 / sweeps(host.in_place(), bytes, 1)?,
            launch_seconds: sweeps(resident.address(), 0, SMALL)?,
            ..Self::default()
        };
        match device.gpu() {
            Some(gpu) => link.copy_with_gpu(device, gpu, host, resident.address(), bytes)?,
            None => link.copy_with_cpu(device, host.first(bytes)?)?,
        }
        Ok(link)
    }

    fn copy_with_cpu(&mut self, device: &Device, from: &[u8]) -> Result<()> {
        let mut to = vec![1; from.len()];
        let seconds = fastest(device, || {
            black_box(&mut to).copy_from_slice(from);
            Ok(())
        })?;
        let rate = from.len() as f64 / seconds;
        (self.to_device, self.to_host, self.both_ways) = (rate, rate, rate);
        Ok(())
    }

    /// `resident` is a copy of the host's first `bytes`, so copies change nothing.
    fn copy_with_gpu(
        &mut self,
        device: &Device,
        gpu: &Gpu,
        host: &HostData,
        resident: u64,
        bytes: usize,
    ) -> Result<()> {
        let copier = Copier::new(gpu, host)?;
        let at = |piece: &std::ops::Range<usize>| resident + piece.start as u64;
        // SAFETY: each piece lies within both sides, which outlive the copier.
        let upload = |piece| unsafe { copier.upload(at(&piece), piece) };
        // SAFETY: likewise.
        let download = |piece| unsafe { copier.download(at(&piece), piece) };
        let all = || pieces(bytes, PIECE_BYTES.min(bytes / 2));

        // The floor is the link's best, and two streams can get more from it than one.
        let other = Copier::new(gpu, host)?;
        let in_turns = || {
            all().zip([&copier, &other].into_iter().cycle()).try_for_each(|(piece, copier)| {
                // SAFETY: as above.
                unsafe { copier.upload(at(&piece), piece) }
            })
        };
        let one_stream = fastest(device, || all().try_for_each(upload))?;
        self.to_device = bytes as f64 / one_stream.min(fastest(device, in_turns)?);
        self.to_host = bytes as f64 / fastest(device, || all().try_for_each(download))?;
        // Each direction goes over its own half, twice.
        let half = || pieces(bytes / 2, PIECE_BYTES);
        let both = fastest(device, || {
            half().chain(half()).try_for_each(|piece| {
                download(piece.start + bytes / 2..piece.end + bytes / 2)?;
                upload(piece)
            })
        })?;
        self.both_ways = 2.0 * bytes as f64 / both;
        self.copy_seconds =
            fastest(device, || (0..SMALL).try_for_each(|_| upload(0..256)))? / SMALL as f64;
        // Some platforms cannot remap, and `cuda-managed` does not.
        self.remap_seconds = remap_seconds(device, gpu).unwrap_or(0.0);
        Ok(())
    }
}

/// The time to map a device frame, grant access to it and unmap it.
fn remap_seconds(device: &Device, gpu: &Gpu) -> Result<f64> {
    const FRAME: usize = 8 << 20;
    const ROUNDS: usize = 25;
    // SAFETY: these structs are plain data, valid as zeros. The frame is mapped only at the address
    // that we reserve, nothing uses it there, and both are freed below.
    unsafe {
        let mut kind: sys::CUmemAllocationProp = std::mem::zeroed();
        kind.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        kind.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        kind.location.id = gpu.context().cu_device();
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: kind.location, flags };

        let (mut address, mut frame) = (0, 0);
        sys::cuMemCreate(&mut frame, FRAME, &kind, 0).result().or_fail("create a frame")?;
        let reserved = sys::cuMemAddressReserve(&mut address, FRAME, 0, 0, 0).result();
        let seconds = reserved.or_fail("reserve addresses").and_then(|()| {
            let round = |_| {
                sys::cuMemMap(address, FRAME, 0, frame, 0).result()?;
                let granted = sys::cuMemSetAccess(address, FRAME, &access, 1).result();
                sys::cuMemUnmap(address, FRAME).result().and(granted)
            };
            let seconds = fastest(device, || (0..ROUNDS).try_for_each(round).or_fail("remap"));
            let _ = sys::cuMemAddressFree(address, FRAME);
            seconds
        });
        let _ = sys::cuMemRelease(frame);
        Ok(seconds? / ROUNDS as f64)
    }
}
