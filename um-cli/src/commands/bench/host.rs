//! The benchmarks' data in ordinary host memory, pinned where there is a GPU: the source of every
//! baseline and of the link's rates.

use std::ops::Range;

use cudarc::driver::sys;
use memmap2::MmapRaw;
use um::Result;

use crate::device::{Device, Driver, host_memory};
use crate::workloads::generate;

const HUGE_PAGE: usize = 2 << 20;

/// Word `index` of the data: a float with 23 random bits, so that one buffer serves k-means and the
/// sweeps, and adding to a word never wraps. Half are from 1 to 2. The others are too small to change
/// a sum of those, and their scattered exponents keep the data from packing.
#[inline]
pub fn word(index: u64) -> u32 {
    let bits = generate::random(0, index);
    let exponent = if bits & 1 == 0 { 127 } else { 1 + bits as u32 % 32 };
    exponent << 23 | (bits >> 41) as u32
}

pub struct HostData {
    /// Owns what `start` points into.
    _memory: MmapRaw,
    start: *mut u8,
    bytes: usize,
    in_place: u64,
    device: Device,
}

impl HostData {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        // Touched huge pages are pinned many times faster than the driver allocates pinned memory.
        let mut memory = host_memory(bytes + HUGE_PAGE)?;
        let _ = memory.advise(memmap2::Advice::HugePage);
        let skip = memory.as_ptr().align_offset(HUGE_PAGE);
        generate::fill(&mut memory[skip..skip + bytes], 0, &word);
        let memory = MmapRaw::from(memory);
        let start = memory.as_mut_ptr().wrapping_add(skip);

        let mut in_place = start as u64;
        if device.gpu().is_some() {
            let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            // SAFETY: the range is ours, and is unregistered before it is unmapped.
            unsafe {
                sys::cuMemHostRegister_v2(start.cast(), bytes, flags)
                    .result()
                    .or_fail("pin the baselines' memory")?;
                sys::cuMemHostGetDevicePointer_v2(&mut in_place, start.cast(), 0)
                    .result()
                    .inspect_err(|_| _ = sys::cuMemHostUnregister(start.cast()))
                    .or_fail("map the baselines' memory")?;
            }
        }
        Ok(Self { _memory: memory, start, bytes, in_place, device: device.clone() })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address at which kernels reach it.
    pub fn in_place(&self) -> u64 {
        self.in_place
    }

    /// The host's address of a range.
    pub fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.bytes);
        self.start.wrapping_add(range.start)
    }

    /// Its first bytes, once the device's stream has ended.
    pub fn first(&mut self, bytes: usize) -> Result<&[u8]> {
        self.device.stream().synchronize()?;
        // SAFETY: the range is ours. Nothing that writes it is queued, or can be while it is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.at(&(0..bytes)), bytes) })
    }
}

impl Drop for HostData {
    fn drop(&mut self) {
        let _ = self.device.stream().synchronize();
        if let Some(gpu) = self.device.gpu() {
            let _ = gpu.context().synchronize();
            // SAFETY: we registered it, and no work is left.
            let _ = unsafe { sys::cuMemHostUnregister(self.start.cast()) };
        }
    }
}
