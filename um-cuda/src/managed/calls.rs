//! The driver's hints for managed memory.
//!
//! cudarc's names and signatures for these change with its version feature, which users may choose,
//! so they are looked up here by their exported names. A context must be current for each.

use std::ffi::{CStr, c_void};

use cudarc::driver::sys::{CUmem_advise, CUmemLocation, CUmemLocationType, CUstream};
use um_core::Result;

use crate::driver::{Code, check, location, symbol, unavailable};

const FIRST_WITH_BATCHES: i32 = 13000;

type Prefetch = unsafe extern "C" fn(u64, usize, CUmemLocation, u32, CUstream) -> Code;
type Advise = unsafe extern "C" fn(u64, usize, CUmem_advise, CUmemLocation) -> Code;
type DiscardBatch = unsafe extern "C" fn(*const u64, *const u64, usize, u64, CUstream) -> Code;
type PrefetchBatch = unsafe extern "C" fn(
    *const u64,
    *const u64,
    usize,
    *const CUmemLocation,
    *const usize,
    usize,
    u64,
    CUstream,
) -> Code;

/// A place for managed pages: a CUDA ordinal, or `None` for the host.
pub(super) type Place = Option<usize>;

/// The address and size of some managed memory.
pub(super) type Extent = (u64, u64);

pub(super) struct Calls {
    prefetch: Prefetch,
    advise: Advise,
    prefetch_batch: Option<PrefetchBatch>,
    discard_batch: Option<DiscardBatch>,
}

/// # Safety
///
/// `F` must be the function's pointer type.
unsafe fn function<F>(name: &CStr) -> Result<F> {
    let address = symbol(name).ok_or_else(|| {
        let name = name.to_string_lossy();
        unavailable(format!("the NVIDIA driver lacks {name}, which cuda-managed needs; update it"))
    })?;
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { std::mem::transmute_copy::<*mut c_void, F>(&address) })
}

fn at(place: Place) -> CUmemLocation {
    match place {
        Some(ordinal) => location(CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, ordinal as i32),
        None => location(CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST, 0),
    }
}

impl Calls {
    pub fn find(version: i32) -> Result<Self> {
        let batches = version >= FIRST_WITH_BATCHES;
        // SAFETY: the types are those of `cuda.h`, and the untyped ones are not called from here.
        unsafe {
            for name in [
                c"cuMemAllocManaged",
                c"cuMemFree_v2",
                c"cuMemRangeGetAttribute",
                c"cuStreamAttachMemAsync",
            ] {
                function::<*mut c_void>(name)?;
            }
            Ok(Self {
                prefetch: function(c"cuMemPrefetchAsync_v2")?,
                advise: function(c"cuMemAdvise_v2")?,
                prefetch_batch: function(c"cuMemPrefetchBatchAsync").ok().filter(|_| batches),
                discard_batch: function(c"cuMemDiscardBatchAsync").ok().filter(|_| batches),
            })
        }
    }

    /// Queues a move of each extent, in one call where the driver can.
    pub fn prefetch(&self, extents: &[Extent], to: Place, stream: CUstream) -> Result<()> {
        if let Some(batch) = self.prefetch_batch.filter(|_| extents.len() > 1) {
            let (addresses, sizes): (Vec<u64>, Vec<u64>) = extents.iter().copied().unzip();
            // SAFETY: the lists have the lengths given, and a prefetch changes no data.
            let code = unsafe {
                batch(addresses.as_ptr(), sizes.as_ptr(), sizes.len(), &at(to), &0, 1, 0, stream)
            };
            // Batches need concurrent access on every device of the machine, not only on ours.
            if code != Code::NOT_SUPPORTED {
                return check(code, "cuMemPrefetchBatchAsync");
            }
        }
        extents.iter().try_for_each(|&(address, bytes)| {
            // SAFETY: the driver checks the range, and a prefetch changes no data.
            let code = unsafe { (self.prefetch)(address, bytes as usize, at(to), 0, stream) };
            check(code, "cuMemPrefetchAsync")
        })
    }

    pub fn advise(
        &self,
        (address, bytes): Extent,
        advice: CUmem_advise,
        place: Place,
    ) -> Result<()> {
        // SAFETY: the driver checks the range, and advice changes no data.
        check(unsafe { (self.advise)(address, bytes as usize, advice, at(place)) }, "cuMemAdvise")
    }

    /// Whether [`discard`](Self::discard) can take memory that starts here. Off a CPU page's
    /// boundary, the driver's rounding could lose its neighbours.
    pub fn can_discard(&self, address: u64) -> bool {
        // SAFETY: it has no precondition.
        let cpu_page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        self.discard_batch.is_some() && address.is_multiple_of(cpu_page)
    }

    /// Queues the loss of some pages' content. Returns false if the driver cannot do that.
    ///
    /// # Safety
    ///
    /// Once the stream gets there, nothing may read the pages until they are written again.
    pub unsafe fn discard(&self, (address, bytes): Extent, stream: CUstream) -> Result<bool> {
        let Some(batch) = self.discard_batch else { return Ok(false) };
        // SAFETY: the lists have one entry each, and the caller has done with the content.
        match unsafe { batch(&address, &bytes, 1, 0, stream) } {
            Code::NOT_SUPPORTED => Ok(false),
            code => check(code, "cuMemDiscardBatchAsync").map(|()| true),
        }
    }
}
