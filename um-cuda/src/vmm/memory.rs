//! Owners for the driver's virtual memory objects: reserved addresses and physical memory.

use cudarc::driver::sys::{self, CUmemLocation, CUmemLocationType};
use um_core::{ErrorKind, Result};

use crate::driver::{cu, location, on_host, twice};

/// How many NUMA nodes are tried for host memory once the nearest is full.
const OTHER_NODES: i32 = 16;

pub(super) fn on_device(ordinal: usize) -> CUmemLocation {
    location(CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, ordinal as i32)
}

pub(super) fn on_node(node: i32) -> CUmemLocation {
    location(CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA, node)
}

fn properties(at: CUmemLocation) -> sys::CUmemAllocationProp {
    // SAFETY: zero is a valid value of every field.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = at;
    properties
}

/// The unit of memory at a location.
pub(super) fn granularity(at: CUmemLocation) -> Result<u64> {
    let mut bytes = 0;
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the pointers are to locals.
    unsafe { cu!(cuMemGetAllocationGranularity(&mut bytes, &properties(at), least)) }?;
    Ok(bytes as u64)
}

/// Physical memory. The driver frees it once this is dropped and every mapping of it is gone.
pub(super) struct Memory(pub u64);

impl Memory {
    pub fn new(bytes: u64, at: CUmemLocation) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointers are to locals.
        unsafe { cu!(cuMemCreate(&mut handle, bytes as usize, &properties(at), 0)) }
            .map(|()| Self(handle))
    }

    /// Host memory on a NUMA node, or on another if that one is full.
    pub fn host(bytes: u64, node: i32) -> Result<Self> {
        match Self::new(bytes, on_node(node)) {
            Err(full) if full.kind() == ErrorKind::OutOfDeviceMemory => (0..OTHER_NODES)
                .filter(|other| *other != node && has_node(*other))
                .find_map(|other| Self::new(bytes, on_node(other)).ok())
                .ok_or_else(|| on_host(full)),
            other => other,
        }
    }

    /// Frees it, or gives it back with the error.
    pub fn release(self) -> Result<(), (Self, um_core::Error)> {
        // SAFETY: the handle is ours, and is not used again after success.
        match unsafe { cu!(cuMemRelease(self.0)) } {
            Ok(()) => {
                std::mem::forget(self);
                Ok(())
            }
            Err(error) => Err((self, error)),
        }
    }
}

fn has_node(node: i32) -> bool {
    std::path::Path::new(&format!("/sys/devices/system/node/node{node}")).exists()
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        let _ = twice(|| unsafe { cu!(cuMemRelease(self.0)) });
    }
}

/// Reserved addresses. Their mappings must be gone before this is dropped.
pub(super) struct Reservation {
    pub base: u64,
    bytes: u64,
}

impl Reservation {
    pub fn new(bytes: u64, alignment: u64) -> Result<Self> {
        let mut base = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuMemAddressReserve(&mut base, bytes as usize, alignment as usize, 0, 0)) }?;
        Ok(Self { base, bytes })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours.
        let _ = twice(|| unsafe { cu!(cuMemAddressFree(self.base, self.bytes as usize)) });
    }
}

/// Who may read and write a mapping.
pub(super) struct Rights(Vec<sys::CUmemAccessDesc>);

impl Rights {
    pub fn new(users: impl Iterator<Item = CUmemLocation>) -> Self {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        Self(users.map(|location| sys::CUmemAccessDesc { location, flags }).collect())
    }

    /// Grants them on addresses that are all mapped.
    pub fn grant(&self, address: u64, bytes: u64) -> Result<()> {
        // SAFETY: the pointer and the count are those of a live vector.
        unsafe { cu!(cuMemSetAccess(address, bytes as usize, self.0.as_ptr(), self.0.len())) }
    }

    /// Takes them away from addresses that are all mapped.
    pub fn revoke(&self, address: u64, bytes: u64) -> Result<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE;
        let none = self.0.iter().map(|right| sys::CUmemAccessDesc { flags, ..*right });
        Self(none.collect()).grant(address, bytes)
    }
}
