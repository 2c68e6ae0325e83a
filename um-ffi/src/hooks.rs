//! Allocators for unchanged PyTorch and CuPy programs.
//!
//! Neither framework reports its accesses, so the hooks hand out always-mapped buffers, or the
//! unified address of an ordinary buffer on `cuda-managed`. Each allocation keeps its manager alive
//! and nothing here is torn down at exit, so a free works however late it comes.
//!
//! The frameworks take no error from a hook. One that fails prints the cause to standard error,
//! leaves it for [`last_error`], and returns null or frees nothing.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;

use um::{Builder, Device, Manager, ProcessLock};

use crate::registry::{self, Owner};
use crate::status::{self, Failure, Outcome, UM_OK, guarded};

/// By CUDA ordinal.
static MANAGERS: ProcessLock<BTreeMap<usize, (Manager, Device)>> = ProcessLock::new();

/// Makes the hooks allocate from `manager` on each CUDA device that it has. Earlier allocations stay
/// with their own manager. A device with no manager set gets one with the environment's settings at
/// its first allocation.
pub fn set_manager(manager: Manager) {
    for (index, &ordinal) in manager.ordinals().iter().enumerate() {
        let replaced = MANAGERS.write().insert(ordinal, (manager.clone(), Device(index)));
        // Outside the lock, since it may wait for its device.
        drop(replaced);
    }
}

/// The manager that the hooks use for a CUDA device, if one has been set or made.
pub fn manager(ordinal: usize) -> Option<Manager> {
    MANAGERS.read().get(&ordinal).map(|(manager, _)| manager.clone())
}

/// The cause of this thread's latest failure in a hook or another call of the C interface.
pub fn last_error() -> Option<String> {
    status::last_error()
}

pub(crate) fn manager_or_default(ordinal: c_int) -> Outcome<(Manager, Device)> {
    let ordinal = usize::try_from(ordinal)
        .map_err(|_| Failure::invalid(format!("there is no CUDA device {ordinal}")))?;
    let mut managers = MANAGERS.write();
    if let Some(known) = managers.get(&ordinal) {
        return Ok(known.clone());
    }
    match Builder::new().devices([ordinal]).build_explained()? {
        // The simulator's addresses would end a real kernel's context, so it is used only by name.
        (_, Some(why_not_cuda)) => Err(why_not_cuda.into()),
        (manager, None) => Ok(managers.entry(ordinal).or_insert((manager, Device(0))).clone()),
    }
}

fn allocate(bytes: usize, ordinal: c_int) -> Outcome<*mut c_void> {
    let (manager, device) = manager_or_default(ordinal)?;
    if manager.backend() == "cuda-managed" {
        let handle = registry::insert(manager.alloc(bytes)?, Owner::Framework);
        return registry::expose(handle)
            .inspect_err(|_| drop(registry::free(handle, Owner::Framework)));
    }
    let buffer = manager.alloc_always_mapped::<u8>(bytes, device)?;
    let address = buffer.device_ptr(device)?;
    registry::insert(buffer, Owner::Framework);
    Ok(address.cast())
}

fn free(address: *mut c_void) -> Outcome {
    match registry::find(address)? {
        (handle, 0) => registry::free(handle, Owner::Framework),
        (_, offset) => Err(Failure::invalid(format!(
            "{address:p} is {offset} bytes into an allocation, not its start"
        ))),
    }
}

fn reported(action: std::fmt::Arguments<'_>, body: impl FnOnce() -> Outcome) {
    if guarded(body) != UM_OK {
        let cause = last_error().unwrap_or_default();
        let _ = writeln!(std::io::stderr(), "um: cannot {action}: {cause}");
    }
}

fn alloc_hook(bytes: usize, ordinal: c_int) -> *mut c_void {
    let mut address = null_mut();
    if bytes > 0 {
        reported(format_args!("allocate {bytes} bytes on CUDA device {ordinal}"), || {
            allocate(bytes, ordinal).map(|allocated| address = allocated)
        });
    }
    address
}

fn free_hook(address: *mut c_void) {
    if !address.is_null() {
        reported(format_args!("free memory"), || free(address));
    }
}

/// The allocating half of PyTorch's `CUDAPluggableAllocator`. `device` is a CUDA ordinal. The memory
/// is zero and ready on every stream. It returns null on failure, and for 0 bytes.
#[unsafe(no_mangle)]
pub extern "C" fn um_torch_alloc(size: usize, device: c_int, _stream: *mut c_void) -> *mut c_void {
    alloc_hook(size, device)
}

/// The freeing half of PyTorch's `CUDAPluggableAllocator`. Like `cudaFree` it waits for the device,
/// and does nothing with null.
#[unsafe(no_mangle)]
pub extern "C" fn um_torch_free(
    address: *mut c_void,
    _size: usize,
    _device: c_int,
    _stream: *mut c_void,
) {
    free_hook(address);
}

/// The allocating half of CuPy's `CFunctionAllocator`; see `um_torch_alloc`.
#[unsafe(no_mangle)]
pub extern "C" fn um_cupy_alloc(_param: *mut c_void, size: usize, device: c_int) -> *mut c_void {
    alloc_hook(size, device)
}

/// The freeing half of CuPy's `CFunctionAllocator`; see `um_torch_free`.
#[unsafe(no_mangle)]
pub extern "C" fn um_cupy_free(_param: *mut c_void, address: *mut c_void, _device: c_int) {
    free_hook(address);
}
