//! The real driver. Calls made here, and those of um's back ends, go straight to it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use crate::abi::*;

unsafe extern "C" {
    fn __real_dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
}

/// The linker sends this library's own `dlopen` calls here. The back ends ask for the driver by its
/// usual names, which in this process mean this library.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: as for `dlopen`, the name is null or a C string.
    unsafe {
        let cuda = !name.is_null() && CStr::from_ptr(name).to_bytes().starts_with(b"libcuda.so");
        __real_dlopen(if cuda { um_exec::DRIVER_LINK.as_ptr() } else { name }, flags)
    }
}

/// The address of one of the driver's functions, or 0. `name` ends in a zero byte.
pub fn symbol(name: &'static str) -> usize {
    // SAFETY: the driver is loaded already, as this library's dependency.
    static DRIVER: LazyLock<usize> =
        LazyLock::new(
            || unsafe { __real_dlopen(um_exec::DRIVER_LINK.as_ptr(), libc::RTLD_LAZY) } as _
        );
    // SAFETY: the handle is never closed, and the name is a C string.
    unsafe { libc::dlsym(*DRIVER as _, name.as_ptr().cast()) as usize }
}

/// The driver's function of this name, or one that fails if the driver is too old to have it.
macro_rules! real {
    ($name:ident($($type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $crate::abi::Code;
        extern "C" fn missing($(_: $type),*) -> $crate::abi::Code {
            $crate::abi::Code::NOT_SUPPORTED
        }
        static FOUND: std::sync::LazyLock<Function> = std::sync::LazyLock::new(|| {
            match $crate::driver::symbol(concat!(stringify!($name), "\0")) {
                0 => missing,
                // SAFETY: the types are those that `cuda.h` gives this name.
                address => unsafe { std::mem::transmute::<usize, Function>(address) },
            }
        });
        *FOUND
    }};
}
pub(crate) use real;

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Outcome {
            let function = real!($name($($type),*));
            // SAFETY: the caller keeps to the driver's rules for this call.
            unsafe { function($($argument),*) }.result()
        }
    )*};
}

functions! {
    cuCtxFromGreenCtx(context: *mut Handle, green: Handle);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxGetDevice(device: *mut i32);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGetDefaultMemPool(pool: *mut Handle, device: i32);
    cuDeviceGetMemPool(pool: *mut Handle, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    cuEventCreate(event: *mut Handle, flags: u32);
    cuEventDestroy_v2(event: Handle);
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);
    cuEventQuery(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventSynchronize(event: Handle);
    cuFuncGetName(name: *mut *const c_char, function: Handle);
    cuFuncGetParamInfo(function: Handle, index: usize, offset: *mut usize, bytes: *mut usize);
    cuGraphBatchMemOpNodeGetParams(node: Handle, out: *mut MemoryOperationsNode);
    cuGraphChildGraphNodeGetGraph(node: Handle, graph: *mut Handle);
    cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize);
    cuGraphKernelNodeGetParams_v2(node: Handle, out: *mut KernelNode);
    cuGraphMemcpyNodeGetParams(node: Handle, out: *mut Copy3d);
    cuGraphMemsetNodeGetParams(node: Handle, out: *mut MemsetNode);
    cuGraphNodeGetType(node: Handle, kind: *mut u32);
    cuKernelGetName(name: *mut *const c_char, kernel: Handle);
    cuKernelGetParamInfo(kernel: Handle, index: usize, offset: *mut usize, bytes: *mut usize);
    cuLaunchKernel(
        kernel: Handle, a: u32, b: u32, c: u32, x: u32, y: u32, z: u32, shared: u32, stream: Handle,
        each: *const *const u64, extra: *const usize
    );
    cuMemHostAlloc(address: *mut Address, bytes: u64, flags: u32);
    cuMemHostGetDevicePointer_v2(on_device: *mut Address, address: Address, flags: u32);
    cuMemcpyDtoHAsync_v2(to: Address, from: Address, bytes: u64, stream: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuModuleLoadData(module: *mut Handle, image: *const c_char);
    cuPointerGetAttributes(count: u32, which: *const u32, out: *const *mut u32, address: Address);
    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamIsCapturing(stream: Handle, status: *mut u32);
    cuStreamQuery(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
}

/// Calls one of the functions above that gives a value through its pointer argument `out`.
///
/// The driver checks its handles, as it would for the program that passed them.
macro_rules! ask {
    (|$out:ident| $function:ident($($argument:expr),*)) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        let $out = value.as_mut_ptr();
        // SAFETY: the pointer is to a local, for which zero and whatever the driver writes are valid.
        unsafe { $crate::driver::$function($($argument),*).map(|()| value.assume_init()) }
    }};
}
pub(crate) use ask;

pub fn current_context() -> Outcome<Handle> {
    ask!(|out| cuCtxGetCurrent(out))
}

pub fn current_device() -> Outcome<i32> {
    ask!(|out| cuCtxGetDevice(out))
}

/// Makes a call with another context current.
pub fn in_context<T>(context: Handle, call: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    if current_context()? == context {
        return call();
    }
    // SAFETY: the driver checks the handle.
    unsafe { cuCtxPushCurrent_v2(context) }?;
    let result = call();
    ask!(|out| cuCtxPopCurrent_v2(out)).and(result)
}

pub fn synchronize(stream: Handle) -> Outcome {
    // SAFETY: the driver checks the handle.
    unsafe { cuStreamSynchronize(stream) }
}

/// The error that ended the stream's context, if one has.
pub fn lasting_error(stream: Handle) -> Option<Code> {
    // SAFETY: the driver checks the handle.
    unsafe { cuStreamQuery(stream) }.err().filter(|code| *code != Code::NOT_READY)
}

pub fn is_capturing(stream: Handle) -> bool {
    ask!(|out| cuStreamIsCapturing(stream, out)) != Ok(0)
}

/// An event. It must be dropped before its context ends.
pub struct Event {
    context: Handle,
    raw: Handle,
}

impl Event {
    pub fn new(context: Handle, timed: bool) -> Outcome<Self> {
        let flags = if timed { 0 } else { 2 };
        in_context(context, || ask!(|out| cuEventCreate(out, flags)))
            .map(|raw| Self { context, raw })
    }

    /// Marks the work so far of a stream in the event's context.
    pub fn record(&self, stream: Handle) -> Outcome {
        // SAFETY: the event is live, and the driver checks the stream.
        in_context(self.context, || unsafe { cuEventRecord(self.raw, stream) })
    }

    /// Makes a stream of `context` wait for it.
    pub fn hold_back(&self, stream: Handle, context: Handle) -> Outcome {
        // SAFETY: as above.
        in_context(context, || unsafe { cuStreamWaitEvent(stream, self.raw, 0) })
    }

    pub fn wait(&self) -> Outcome {
        // SAFETY: the event is live.
        in_context(self.context, || unsafe { cuEventSynchronize(self.raw) })
    }

    pub fn query(&self) -> Outcome {
        // SAFETY: the event is live.
        in_context(self.context, || unsafe { cuEventQuery(self.raw) })
    }

    /// Both events are timed. It fails as not ready until both have passed.
    pub fn seconds_until(&self, end: &Self) -> Outcome<f64> {
        in_context(self.context, || ask!(|out| cuEventElapsedTime(out, self.raw, end.raw)))
            .map(|milliseconds| f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it for waits that are queued.
        let _ = in_context(self.context, || unsafe { cuEventDestroy_v2(self.raw) });
    }
}

/// What the driver knows an address as.
#[derive(PartialEq)]
pub enum MemoryKind {
    Pageable,
    Pinned,
    Device,
}

pub fn memory_kind(address: Address) -> MemoryKind {
    const MEMORY_TYPE: u32 = 2;
    match ask!(|out| cuPointerGetAttributes(1, &MEMORY_TYPE, &out, address)) {
        Ok(1) => MemoryKind::Pinned,
        Ok(2..) => MemoryKind::Device,
        _ => MemoryKind::Pageable,
    }
}
