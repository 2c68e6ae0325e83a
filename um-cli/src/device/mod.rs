//! One stream of the GPU or the simulator: launches, timing, and memory for kernels' own state.
//!
//! That state (sums, centres, candidates) is not paged, so that a manager's statistics describe the
//! data alone.

mod gpu;
pub mod kernel;

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytemuck::Pod;
use cudarc::driver::CudaEvent;
pub use gpu::{DeviceMemory, Driver, Gpu};
use kernel::Kernel;
use memmap2::{MmapMut, MmapRaw};
use um::{Error, ErrorKind, Manager, Result, Stream};

/// Where kernels run. Clones share the stream.
#[derive(Clone)]
pub struct Device {
    // Dropped before the stream that it borrows.
    gpu: Option<Rc<Gpu>>,
    stream: Stream,
}

impl Device {
    /// A new stream of `manager`.
    pub fn new(manager: &Manager) -> Result<Self> {
        let stream = manager.stream()?;
        let gpu = match manager.backend() {
            "sim" => None,
            _ => Some(Rc::new(Gpu::new(&stream)?)),
        };
        Ok(Self { gpu, stream })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_deref()
    }

    /// Queues a kernel.
    ///
    /// # Safety
    ///
    /// What [`Kernel::simulate`] requires must hold on this device from when the work queued so far
    /// has ended until the kernel has.
    pub unsafe fn launch<K: Kernel>(&self, kernel: K) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.gpu() {
                Some(gpu) => gpu.launch(kernel),
                None => um::sim::launch(&self.stream, (), move |()| kernel::simulate(&kernel)),
            }
        }
    }

    /// Notes when the work queued so far ends, without waiting for it.
    pub fn mark(&self) -> Result<Mark> {
        if let Some(gpu) = self.gpu() {
            return gpu.timed_event().map(Mark::Gpu);
        }
        let time = Arc::new(OnceLock::new());
        let shared = Arc::clone(&time);
        um::sim::launch(&self.stream, (), move |()| _ = shared.set(Instant::now()))?;
        Ok(Mark::Host(time))
    }

    /// Waits for the stream, and gives the seconds from each mark to the next.
    pub fn intervals(&self, marks: &[Mark]) -> Result<Vec<f64>> {
        self.stream.synchronize()?;
        let between = |pair: &[Mark]| match pair {
            [Mark::Gpu(start), Mark::Gpu(end)] => {
                Ok(f64::from(start.elapsed_ms(end).or_fail("time a pass")?) / 1e3)
            }
            [Mark::Host(start), Mark::Host(end)] => Ok((*end.wait() - *start.wait()).as_secs_f64()),
            _ => unreachable!("one device makes one kind of mark"),
        };
        marks.windows(2).map(between).collect()
    }
}

/// A point in a stream's work, and its time.
pub enum Mark {
    Gpu(CudaEvent),
    Host(Arc<OnceLock<Instant>>),
}

/// Zeroed host memory, or an error that says how much was wanted.
pub fn host_memory(bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes).map_err(|cause| {
        let message = format!("cannot allocate {} on the host", um::format_size(bytes as u64));
        Error::with_source(ErrorKind::OutOfHostMemory, message, cause)
    })
}

/// Plain memory of a device, for the kernels of its stream. Every use by the host, dropping it
/// included, first waits for that stream.
pub struct Scratch<T> {
    memory: Memory,
    len: usize,
    device: Device,
    values: PhantomData<T>,
}

enum Memory {
    Gpu(DeviceMemory),
    Host(MmapRaw),
}

impl<T: Pod> Scratch<T> {
    /// Room for `len` values, of any content.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>()).max(1);
        let memory = match device.gpu() {
            Some(_) => Memory::Gpu(DeviceMemory::new(bytes)?),
            None => Memory::Host(host_memory(bytes)?.into()),
        };
        Ok(Self { memory, len, device: device.clone(), values: PhantomData })
    }

    pub fn from_slice(device: &Device, values: &[T]) -> Result<Self> {
        let mut scratch = Self::new(device, values.len())?;
        scratch.write(values)?;
        Ok(scratch)
    }

    pub fn address(&self) -> u64 {
        match &self.memory {
            Memory::Gpu(memory) => memory.address(),
            Memory::Host(memory) => memory.as_mut_ptr() as u64,
        }
    }

    /// Replaces its first values.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        assert!(values.len() <= self.len);
        self.device.stream.synchronize()?;
        // SAFETY: there is room, and no kernel is using it until the copy has ended.
        unsafe {
            match self.device.gpu() {
                Some(gpu) => gpu.upload(self.address(), values)?,
                None => values.as_ptr().copy_to(self.address() as *mut T, values.len()),
            }
        }
        self.device.stream.synchronize()
    }

    pub fn read(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len];
        self.device.stream.synchronize()?;
        // SAFETY: both sides have `len` values, and no kernel is using them.
        unsafe {
            match self.device.gpu() {
                Some(gpu) => gpu.download(&mut values, self.address())?,
                None => values.as_mut_ptr().copy_from(self.address() as *const T, self.len),
            }
        }
        Ok(values)
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        // It fails only when no kernel can be running any more.
        let _ = self.device.stream.synchronize();
    }
}
