//! Finding the driver.
//!
//! cudarc panics on a missing library or symbol, so [`load`] checks for both before the first call.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys;
use um_core::{Error, ErrorKind, Result};

pub(crate) use crate::call::{Code, check, cu, raw, safely};

/// CUDA 12.2, the first with host memory in the virtual memory API.
const OLDEST_VERSION: i32 = 12020;

/// Every function that this crate calls on any path, cudarc's own calls included.
const SYMBOLS: &[&CStr] = &[
    c"cuInit",
    c"cuCtxGetCurrent",
    c"cuCtxGetDevice",
    c"cuCtxSetCurrent",
    c"cuCtxSynchronize",
    c"cuDeviceCanAccessPeer",
    c"cuDeviceGet",
    c"cuDeviceGetAttribute",
    c"cuDeviceGetCount",
    c"cuDevicePrimaryCtxRelease_v2",
    c"cuDevicePrimaryCtxRetain",
    c"cuEventCreate",
    c"cuEventDestroy_v2",
    c"cuEventQuery",
    c"cuEventRecord",
    c"cuEventSynchronize",
    c"cuLaunchKernel",
    c"cuMemAddressFree",
    c"cuMemAddressReserve",
    c"cuMemCreate",
    c"cuMemFreeHost",
    c"cuMemGetAllocationGranularity",
    c"cuMemGetInfo_v2",
    c"cuMemHostAlloc",
    c"cuMemHostRegister_v2",
    c"cuMemHostUnregister",
    c"cuMemMap",
    c"cuMemRelease",
    c"cuMemSetAccess",
    c"cuMemUnmap",
    c"cuMemcpy2DAsync_v2",
    c"cuMemcpyAsync",
    c"cuMemsetD8Async",
    c"cuModuleGetFunction",
    c"cuModuleLoadData",
    c"cuModuleUnload",
    c"cuStreamCreate",
    c"cuStreamCreateWithPriority",
    c"cuStreamDestroy_v2",
    c"cuStreamGetCtx",
    c"cuStreamGetId",
    c"cuStreamIsCapturing",
    c"cuStreamSynchronize",
    c"cuStreamWaitEvent",
];

/// For calls that allocate on the host: the driver has one code for both kinds of memory.
pub(crate) fn on_host(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfDeviceMemory => {
            Error::with_source(ErrorKind::OutOfHostMemory, "cannot pin more host memory", error)
        }
        _ => error,
    }
}

/// For a call that frees something, where there is no caller to report to and retry.
pub(crate) fn twice(mut call: impl FnMut() -> Result<()>) -> Result<()> {
    call().or_else(|_| call()).inspect_err(|error| tracing::warn!(%error, "memory is leaked"))
}

pub(crate) fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// The address of a driver function, if the driver has it.
pub(crate) fn symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the handle is that of a library which is never closed, and the name ends in NUL.
    let address = unsafe { libc::dlsym(library()? as *mut c_void, name.as_ptr()) };
    (!address.is_null()).then_some(address)
}

fn library() -> Option<usize> {
    static HANDLE: OnceLock<usize> = OnceLock::new();
    if HANDLE.get().is_none() {
        // The names and their order are cudarc's, so both find the same library.
        let opened = [c"libcuda.so", c"libcuda.so.1"].into_iter().find_map(|name| {
            // SAFETY: loading the driver runs its initialisers, which is what we are here for.
            let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) };
            (!handle.is_null()).then_some(handle as usize)
        })?;
        HANDLE.get_or_init(|| opened);
    }
    HANDLE.get().copied()
}

/// Loads and initialises the driver. Returns its version, such as 12020.
pub(crate) fn load() -> Result<i32> {
    if library().is_none() {
        return Err(unavailable("no NVIDIA driver was found (libcuda.so.1 cannot be loaded)"));
    }
    let lacks = |name: &CStr| {
        unavailable(format!("the NVIDIA driver lacks {}; update it", name.to_string_lossy()))
    };
    symbol(c"cuDriverGetVersion").ok_or_else(|| lacks(c"cuDriverGetVersion"))?;
    let mut version = 0;
    // SAFETY: the symbol exists, and the pointer is to a local.
    unsafe { cu!(cuDriverGetVersion(&mut version)) }.map_err(cannot_start)?;
    if version < OLDEST_VERSION {
        return Err(unavailable(format!(
            "the NVIDIA driver supports CUDA {}.{}, and um needs 12.2 (driver 535) or later",
            version / 1000,
            version % 1000 / 10
        )));
    }
    if let Some(name) = SYMBOLS.iter().find(|name| symbol(name).is_none()) {
        return Err(lacks(name));
    }
    // SAFETY: the symbol exists, and 0 is the only valid flag.
    unsafe { cu!(cuInit(0)) }.map_err(cannot_start)?;
    Ok(version)
}

fn cannot_start(cause: Error) -> Error {
    Error::with_source(ErrorKind::Unavailable, "the NVIDIA driver cannot start", cause)
}

/// A `CUmemLocation`. Its second field is an `int` in every CUDA version, under several names.
pub(crate) fn location(kind: sys::CUmemLocationType, id: i32) -> sys::CUmemLocation {
    // SAFETY: the struct is these two 32-bit fields, and `kind` is valid for the first.
    unsafe { std::mem::transmute([kind as i32, id]) }
}
