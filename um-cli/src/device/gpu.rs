//! The kernels on a real GPU, and plain device memory, through cudarc.
//!
//! All of it is used on the thread that made the [`Gpu`], where its context is current.

use std::ffi::CString;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result, sys};
use um::{Result, Stream};

use super::kernel::{Kernel, PTX, THREADS};

/// Turns a driver's failure into ours.
pub trait Driver<T> {
    /// `doing` completes the words "trying to ...".
    fn or_fail(self, doing: &str) -> Result<T>;
}

impl<T> Driver<T> for Result<T, DriverError> {
    fn or_fail(self, doing: &str) -> Result<T> {
        um::cuda::safely(self, &format!("trying to {doing}"))
    }
}

/// The loaded kernels, and the stream that they are launched on.
pub struct Gpu {
    stream: Arc<CudaStream>,
    module: sys::CUmodule,
    functions: std::cell::RefCell<Vec<(&'static str, sys::CUfunction)>>,
    processors: u64,
}

impl Gpu {
    /// `stream` is of a CUDA back end on the first card, and must outlive the result.
    pub(super) fn new(stream: &Stream) -> Result<Self> {
        let context = CudaContext::new(0).or_fail("open the GPU")?;
        let processors = context
            .attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            .or_fail("count the GPU's multiprocessors")?;
        // SAFETY: the stream is of this primary context and outlives us, and PTX ends with a NUL.
        let (stream, module) = unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast());
            (context.wrap_borrowed_stream(stream.handle() as _), module)
        };
        let module = module.or_fail("load the kernels, which need compute capability 6.0")?;
        Ok(Self { stream, module, functions: Default::default(), processors: processors as u64 })
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    pub fn total_bytes(&self) -> Result<u64> {
        Ok(self.context().total_mem().or_fail("read the size of the GPU")? as u64)
    }

    pub(super) fn timed_event(&self) -> Result<CudaEvent> {
        let timed = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
        self.stream.record_event(timed).or_fail("record an event")
    }

    fn function(&self, name: &'static str) -> Result<sys::CUfunction> {
        let mut functions = self.functions.borrow_mut();
        if let Some(&(_, function)) = functions.iter().find(|(known, _)| *known == name) {
            return Ok(function);
        }
        let symbol = CString::new(name).expect("kernel names hold no NUL");
        // SAFETY: the module is loaded until we are dropped.
        let function = unsafe { result::module::get_function(self.module, symbol) };
        let function = function.or_fail(&format!("find the kernel {name}"))?;
        functions.push((name, function));
        Ok(function)
    }

    /// # Safety
    ///
    /// As for [`Device::launch`](super::Device::launch).
    pub(super) unsafe fn launch<K: Kernel>(&self, mut kernel: K) -> Result<()> {
        let function = self.function(kernel.name())?;
        let blocks = kernel.blocks(self.processors).clamp(1, i32::MAX as u64) as u32;
        let (grid, block) = ((blocks, 1, 1), (THREADS, 1, 1));
        let arguments = &mut [(&raw mut kernel).cast()];
        // SAFETY: the kernel's one parameter is this struct, and the caller vouches for its fields.
        unsafe {
            result::launch_kernel(function, grid, block, 0, self.stream.cu_stream(), arguments)
        }
        .or_fail("launch a kernel")
    }

    /// # Safety
    ///
    /// `to` must have room for the values, and the caller must wait for the stream.
    pub(super) unsafe fn upload<T: Pod>(&self, to: u64, values: &[T]) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { result::memcpy_htod_async(to, values, self.stream.cu_stream()) }
            .or_fail("copy to the GPU")
    }

    /// # Safety
    ///
    /// `from` must hold as many values, and no kernel may be writing them.
    pub(super) unsafe fn download<T: Pod>(&self, values: &mut [T], from: u64) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { result::memcpy_dtoh_sync(values, from) }.or_fail("copy from the GPU")
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: its kernels ran on this stream alone, and have ended.
        let _ = unsafe { result::module::unload(self.module) };
    }
}

/// One allocation by the driver. Its owner waits for the work that uses it before dropping it.
pub struct DeviceMemory(u64);

impl DeviceMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let doing = format!("allocate {} beside the budget", um::format_size(bytes as u64));
        // SAFETY: only its address is given out.
        unsafe { result::malloc_sync(bytes) }.or_fail(&doing).map(Self)
    }

    /// Memory that the driver pages by itself.
    pub fn managed(bytes: usize) -> Result<Self> {
        // SAFETY: only its address is given out.
        unsafe { result::malloc_managed(bytes, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL) }
            .or_fail("allocate managed memory")
            .map(Self)
    }

    pub fn address(&self) -> u64 {
        self.0
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: we allocated it, and its owner has waited for its users.
        let _ = unsafe { result::free_sync(self.0) };
    }
}
