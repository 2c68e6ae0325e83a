//! Buffers: making and freeing them, and their addresses.

use std::ffi::{c_char, c_int, c_void};

use um::{ManagedBuffer, Manager};

use crate::args::{self, returning};
use crate::manager::{MANAGERS, ManagerHandle};
use crate::registry::{self, BufferHandle, Owner};
use crate::status::{Failure, Outcome, Status, guarded};

/// # Safety
///
/// `buffer` is null or writable.
unsafe fn make(
    manager: *mut ManagerHandle,
    buffer: *mut *mut BufferHandle,
    allocate: impl FnOnce(Manager) -> Outcome<ManagedBuffer<u8>>,
) -> Status {
    let registered = || Ok(registry::insert(allocate(MANAGERS.get(manager)?)?, Owner::Program));
    // SAFETY: the caller's promise.
    unsafe { returning(buffer, "buffer", registered) }
}

/// Makes a buffer of zeros, aligned to 256 bytes. It costs no memory until it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_alloc(
    manager: *mut ManagerHandle,
    bytes: usize,
    buffer: *mut *mut BufferHandle,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { make(manager, buffer, |manager| Ok(manager.alloc(bytes)?)) }
}

/// Makes a buffer of zeros that kernels on `device` may use with no lease. Its pages are on the
/// device while the budget lasts, and in host memory after that. Views, moves and freeing it wait
/// for the whole device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_alloc_always_mapped(
    manager: *mut ManagerHandle,
    bytes: usize,
    device: c_int,
    buffer: *mut *mut BufferHandle,
) -> Status {
    let allocate =
        |manager: Manager| Ok(manager.alloc_always_mapped(bytes, args::device(device)?)?);
    // SAFETY: the header's contract.
    unsafe { make(manager, buffer, allocate) }
}

/// Makes a read-only buffer of a range of a file, which may be larger than RAM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_map_file(
    manager: *mut ManagerHandle,
    path: *const c_char,
    offset: u64,
    bytes: usize,
    buffer: *mut *mut BufferHandle,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { make(manager, buffer, |manager| Ok(manager.map_file(file(path)?, offset, bytes)?)) }
}

/// Makes a buffer that updates a range of a file, which may be larger than RAM. The file has its
/// bytes once `um_flush` has succeeded; `um_free` flushes too, but can only print a failure.
/// "cuda-managed" has no such buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_map_file_writable(
    manager: *mut ManagerHandle,
    path: *const c_char,
    offset: u64,
    bytes: usize,
    buffer: *mut *mut BufferHandle,
) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        make(manager, buffer, |manager| Ok(manager.map_file_mut(file(path)?, offset, bytes)?))
    }
}

/// The same for a new file of zeros, in place of any other at `path`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_create_file(
    manager: *mut ManagerHandle,
    path: *const c_char,
    bytes: usize,
    buffer: *mut *mut BufferHandle,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { make(manager, buffer, |manager| Ok(manager.create_file(file(path)?, &[], bytes)?)) }
}

/// # Safety
///
/// `path` is null or a C string that lives for `'a`.
unsafe fn file<'a>(path: *const c_char) -> Outcome<&'a std::path::Path> {
    // SAFETY: the caller's promise.
    unsafe { args::string(path) }
        .map(args::path)
        .ok_or_else(|| Failure::invalid("the path is null"))
}

/// Ends the handle. The memory is freed after the buffer's open views and leases, and the kernels
/// queued under them, have ended. If kernels could use it with no lease, this waits for the device.
#[unsafe(no_mangle)]
pub extern "C" fn um_free(buffer: *mut BufferHandle) -> Status {
    guarded(|| registry::free(buffer, Owner::Program))
}

/// The size that a buffer was made with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_buffer_size(buffer: *mut BufferHandle, bytes: *mut usize) -> Status {
    // SAFETY: the header's contract.
    unsafe { returning(bytes, "bytes", || Ok(registry::get(buffer)?.bytes.len())) }
}

/// A buffer's address on a device, which never changes. Kernels may use the ranges that are leased
/// for their stream, or all of an always-mapped buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_device_address(
    buffer: *mut BufferHandle,
    device: c_int,
    address: *mut *mut c_void,
) -> Status {
    let start = || Ok(registry::get(buffer)?.bytes.device_ptr(args::device(device)?)?.cast());
    // SAFETY: the header's contract.
    unsafe { returning(address, "address", start) }
}

/// The one address that host code and kernels may both use with no view or lease, as with
/// `cudaMallocManaged`. Only "sim" and "cuda-managed" have one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_unified_address(
    buffer: *mut BufferHandle,
    address: *mut *mut c_void,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { returning(address, "address", || registry::expose(buffer)) }
}

/// Finds the live buffer that holds a device or unified address, those from the allocator hooks
/// included. `offset` gets the address's place in it, and may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_find(
    address: *const c_void,
    buffer: *mut *mut BufferHandle,
    offset: *mut usize,
) -> Status {
    let mut unwanted = 0;
    let offset = if offset.is_null() { &raw mut unwanted } else { offset };
    // SAFETY: the header's contract, and `clear` has checked `offset`.
    unsafe {
        returning(buffer, "buffer", || {
            args::clear(offset, "offset")?;
            let (handle, place) = registry::find(address)?;
            offset.write(place);
            Ok(handle)
        })
    }
}
