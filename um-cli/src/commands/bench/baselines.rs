//! The ways to run a job without um. Each uses plain driver allocations alone, and leaves the
//! host's data as it found it.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, sys};
use serde::Serialize;
use um::Result;

use super::host::HostData;
use super::trial::{Passes, Trial};
use crate::device::{Device, DeviceMemory, Driver, Gpu, Scratch};
use crate::harness::Job;

/// The size of each copy, enough for the link's full rate.
pub const PIECE_BYTES: usize = 32 << 20;

/// Seconds a pass, where that way could be run.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Baselines {
    /// Everything in device memory, and one kernel.
    pub resident: Option<f64>,
    pub double_buffered: Option<f64>,
    pub in_place: Option<f64>,
    /// Plain managed memory, with only the budget free on the card. Measured for `cuda-managed`.
    pub demand_paged: Option<f64>,
    /// um itself, with packing off.
    pub unpacked: Option<f64>,
}

pub fn pieces(bytes: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes).step_by(step).map(move |start| start..bytes.min(start + step))
}

/// Times one kernel a pass over the data at `address`.
///
/// # Safety
///
/// `address` must hold the trial's data, for `device` alone, until its stream has ended.
unsafe fn whole(device: &Device, trial: &mut Trial, passes: Passes, address: u64) -> Result<f64> {
    let bytes = trial.bytes;
    let timing = trial.time(device, passes, None, &mut |job| {
        job.begin()?;
        // SAFETY: passed on from the caller.
        unsafe { job.launch(address, 0..bytes) }
    });
    Ok(timing?.seconds)
}

pub fn resident(
    device: &Device,
    host: &mut HostData,
    trial: &mut Trial,
    passes: Passes,
) -> Result<f64> {
    let memory = Scratch::from_slice(device, host.first(trial.bytes)?)?;
    // SAFETY: it is a copy of the data, and waits for the stream when dropped.
    unsafe { whole(device, trial, passes, memory.address()) }
}

pub fn in_place(
    device: &Device,
    host: &mut HostData,
    trial: &mut Trial,
    passes: Passes,
) -> Result<f64> {
    assert!(trial.bytes <= host.bytes());
    // SAFETY: it holds the data, and waits for the stream before any other use.
    unsafe { whole(device, trial, passes, host.in_place()) }
}

pub fn demand_paged(
    device: &Device,
    gpu: &Gpu,
    host: &mut HostData,
    trial: &mut Trial,
    passes: Passes,
    budget: usize,
) -> Result<f64> {
    // The driver has no budget: it pages within whatever is free.
    let (free, _) = gpu.context().mem_get_info().or_fail("read the GPU's free memory")?;
    let _ballast = DeviceMemory::new(free.saturating_sub(budget).max(1))?;
    let memory = DeviceMemory::managed(trial.bytes)?;
    let data = host.first(trial.bytes)?;
    // SAFETY: the new memory is as large as the data and the host can write it, since no kernel is
    // running. It is freed only after the stream has ended.
    let seconds = unsafe {
        data.as_ptr().copy_to_nonoverlapping(memory.address() as *mut u8, data.len());
        whole(device, trial, passes, memory.address())
    };
    device.stream().synchronize()?;
    seconds
}

/// Copies every piece in on one stream while the kernel of the last one runs. A job that writes
/// gets a third buffer, for the piece that is on its way back.
pub fn double_buffered(
    device: &Device,
    gpu: &Gpu,
    host: &mut HostData,
    trial: &mut Trial,
    passes: Passes,
) -> Result<f64> {
    let (bytes, step) = (trial.bytes, PIECE_BYTES.min(trial.bytes / 4));
    let buffers = Scratch::<u8>::new(device, 3 * step)?;
    let copier = Copier::new(gpu, host)?;
    let mut vacated: [Option<CudaEvent>; 3] = Default::default();
    let mut turn = 0;
    let mut pass = |job: &mut dyn Job| {
        job.begin()?;
        for piece in pieces(bytes, step) {
            turn = (turn + 1) % if job.writes() { 3 } else { 2 };
            let buffer = buffers.address() + (turn * step) as u64;
            if let Some(event) = &vacated[turn] {
                copier.up.wait(event).or_fail("order the streams")?;
            }
            // SAFETY: the buffer holds a piece, and events order its upload, its kernel, its
            // download and its next upload. The same wait puts a piece's download before its
            // upload in the next pass, as there are more pieces than buffers.
            let last_user = unsafe {
                copier.upload(buffer, piece.clone())?;
                gpu.stream().join(&copier.up).or_fail("order the streams")?;
                job.launch(buffer, piece.clone())?;
                if job.writes() {
                    copier.down.join(gpu.stream()).or_fail("order the streams")?;
                    copier.download(buffer, piece)?;
                    &copier.down
                } else {
                    gpu.stream()
                }
            };
            vacated[turn] = Some(last_user.record_event(None).or_fail("record an event")?);
        }
        Ok(())
    };
    Ok(trial.time(device, passes, None, &mut pass)?.seconds)
}

/// A stream for each direction between the host's data and the device. Dropping it waits for both.
pub struct Copier<'a> {
    host: &'a HostData,
    up: Arc<CudaStream>,
    down: Arc<CudaStream>,
}

impl<'a> Copier<'a> {
    pub fn new(gpu: &Gpu, host: &'a HostData) -> Result<Self> {
        let stream = || gpu.context().new_stream().or_fail("create a stream");
        Ok(Self { host, up: stream()?, down: stream()? })
    }

    /// # Safety
    ///
    /// `to` must have room for the piece, and the caller must order other uses of both sides.
    pub unsafe fn upload(&self, to: u64, piece: Range<usize>) -> Result<()> {
        let from = self.host.at(&piece).cast();
        // SAFETY: passed on from the caller.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, from, piece.len(), self.up.cu_stream()) }
            .result()
            .or_fail("copy to the GPU")
    }

    /// # Safety
    ///
    /// `from` must hold the piece, and the caller must order other uses of both sides.
    pub unsafe fn download(&self, from: u64, piece: Range<usize>) -> Result<()> {
        let to = self.host.at(&piece).cast();
        // SAFETY: passed on from the caller.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to, from, piece.len(), self.down.cu_stream()) }
            .result()
            .or_fail("copy from the GPU")
    }
}

impl Drop for Copier<'_> {
    fn drop(&mut self) {
        let _ = (self.up.synchronize(), self.down.synchronize());
    }
}
