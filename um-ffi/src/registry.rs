//! The live buffers, by handle and by address.
//!
//! A buffer's addresses leave the registry before its memory is freed, so no two entries overlap.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use um::{Device, ManagedBuffer, ProcessLock, SharedBuffer};

use crate::handle::Table;
use crate::status::{Failure, Outcome, UM_ERROR_BAD_HANDLE};

/// Bytes that may be more than the budget holds.
pub struct BufferHandle {}

/// Who allocated a buffer, and so who may free it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Program,
    Framework,
}

pub(crate) struct Buffer {
    pub bytes: SharedBuffer<u8>,
    owner: Owner,
    /// Its unified address, once that has been handed out.
    unified: OnceLock<usize>,
}

/// One address range of a buffer: its window on a device, or its unified address.
#[derive(Clone, Copy)]
struct Extent {
    len: usize,
    handle: usize,
}

static BUFFERS: Table<BufferHandle, Arc<Buffer>> = Table::new("buffer");
/// Ordered, so that an address inside a buffer finds it.
static EXTENTS: ProcessLock<BTreeMap<usize, Extent>> = ProcessLock::new();

impl Buffer {
    fn windows(&self) -> impl Iterator<Item = usize> {
        let devices = (0..self.bytes.manager().device_count()).map(Device);
        devices.filter_map(|device| self.bytes.device_ptr(device).ok()).map(|start| start.addr())
    }
}

pub(crate) fn insert(bytes: ManagedBuffer<u8>, owner: Owner) -> *mut BufferHandle {
    let buffer = Arc::new(Buffer { bytes: bytes.into_shared(), owner, unified: OnceLock::new() });
    let handle = BUFFERS.insert(buffer.clone());
    let extent = Extent { len: buffer.bytes.len(), handle: handle.addr() };
    EXTENTS.write().extend(buffer.windows().map(|start| (start, extent)));
    handle
}

pub(crate) fn get(handle: *const BufferHandle) -> Outcome<Arc<Buffer>> {
    BUFFERS.get(handle)
}

/// The buffer's unified address, by which it can be found from now on.
pub(crate) fn expose(handle: *const BufferHandle) -> Outcome<*mut c_void> {
    let buffer = get(handle)?;
    let start = buffer.bytes.unified_ptr()?;
    let mut extents = EXTENTS.write();
    buffer.unified.get_or_init(|| start.addr());
    // Another thread may have freed it meanwhile, and would not remove the entry.
    get(handle)?;
    extents.insert(start.addr(), Extent { len: buffer.bytes.len(), handle: handle.addr() });
    Ok(start.cast())
}

/// The buffer that holds an address, and the offset in it.
pub(crate) fn find(address: *const c_void) -> Outcome<(*mut BufferHandle, usize)> {
    let extents = EXTENTS.read();
    let below = extents.range(..=address.addr()).next_back();
    below
        .map(|(start, extent)| (extent, address.addr() - start))
        .filter(|(extent, offset)| *offset < extent.len.max(1))
        .map(|(extent, offset)| (std::ptr::without_provenance_mut(extent.handle), offset))
        .ok_or_else(|| {
            Failure::new(UM_ERROR_BAD_HANDLE, format!("{address:p} is in no live buffer"))
        })
}

pub(crate) fn free(handle: *const BufferHandle, by: Owner) -> Outcome {
    let buffer = get(handle)?;
    if buffer.owner != by {
        return Err(Failure::invalid(match buffer.owner {
            Owner::Program => "the buffer is not from an allocator hook; free it with um_free",
            Owner::Framework => "the buffer is from an allocator hook, and its framework frees it",
        }));
    }
    let manager = buffer.bytes.manager();
    // Kernels use managed memory with no lease, and no fault would tell us of a late one.
    if !manager.is_exact() && buffer.unified.get().is_some() {
        manager.synchronize()?;
    }
    BUFFERS.take(handle)?;
    let mut extents = EXTENTS.write();
    for start in buffer.windows().chain(buffer.unified.get().copied()) {
        extents.remove(&start);
    }
    // Freeing may wait for the device.
    drop(extents);
    Ok(())
}
