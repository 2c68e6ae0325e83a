//! Device access to buffers: leases and copies on the caller's own streams.

use std::ffi::{c_int, c_void};

use um::{Access, Lease, LeaseMut, Manager, Stream};

use crate::args::{self, Growing, range, returning};
use crate::handle::Table;
use crate::registry::{self, BufferHandle};
use crate::status::{Failure, Outcome, Status, guarded};
use crate::view::access_of;

/// A stream's right to use some ranges on its device.
pub struct LeaseHandle {}

struct Leases {
    reading: Vec<Lease<'static, u8>>,
    writing: Vec<LeaseMut<'static, u8>>,
}

static LEASES: Table<LeaseHandle, Leases> = Table::new("lease");

/// Keeps leases open until `um_lease_end`.
pub(crate) fn keep(
    reading: Vec<Lease<'static, u8>>,
    writing: Vec<LeaseMut<'static, u8>>,
) -> *mut LeaseHandle {
    LEASES.insert(Leases { reading, writing })
}

/// The most ranges in one lease.
pub const UM_MAX_RANGES: usize = 1048576;

/// One range of a lease.
#[repr(C)]
pub struct LeaseRange {
    /// `sizeof(um_range)`.
    size: usize,
    /// The buffer that it is in.
    buffer: *mut BufferHandle,
    /// Its first byte.
    offset: usize,
    /// Its length.
    bytes: usize,
    /// `UM_READ`, `UM_WRITE` or `UM_OVERWRITE`.
    access: i64,
    /// Set by `um_lease_begin`: the first byte's address on the device.
    address: *mut c_void,
}

// SAFETY: six words, all of them numbers or raw pointers.
unsafe impl Growing for LeaseRange {
    const NAME: &str = "um_range";
    const FIRST_SIZE: usize = 48;
}

/// # Safety
///
/// `raw` is a stream of the device that outlives the result and its leases.
pub(crate) unsafe fn borrow(manager: &Manager, device: c_int, raw: *mut c_void) -> Outcome<Stream> {
    // SAFETY: the caller's promise.
    Ok(unsafe { manager.stream_from_raw(args::device(device)?, raw as u64) }?)
}

/// The items of the caller's array, whose stride is that of the caller's header.
///
/// # Safety
///
/// `first` is null or has `count` items.
unsafe fn items(first: *mut LeaseRange, count: usize) -> Outcome<Vec<*mut LeaseRange>> {
    if !(1..=UM_MAX_RANGES).contains(&count) {
        let message = format!("a lease has 1 to {UM_MAX_RANGES} ranges, not {count}");
        return Err(Failure::invalid(message));
    }
    // SAFETY: the caller's promise.
    let stride = unsafe { args::declared_size(first) }?;
    let item = |index| {
        let item = first.wrapping_byte_add(index * stride);
        // SAFETY: the caller's promise.
        match unsafe { args::declared_size(item) }? == stride {
            true => Ok(item),
            false => Err(Failure::invalid(format!("ranges 0 and {index} differ in `size`"))),
        }
    };
    (0..count).map(item).collect()
}

/// Leases ranges of one manager's buffers, all or none, for kernels on a stream of `device`. It
/// starts the copies and makes the stream wait for them. What exceeds the budget is mapped from host
/// memory at the same address.
///
/// `stream` is a `cudaStream_t` or `CUstream` that lives until `um_lease_end`. Null is the legacy
/// default stream; pass `cudaStreamPerThread` for the other. On "sim" it is ignored, and the calling
/// thread stands for the device: it may use the addresses until the lease ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_lease_begin(
    ranges: *mut LeaseRange,
    count: usize,
    device: c_int,
    stream: *mut c_void,
    lease: *mut *mut LeaseHandle,
) -> Status {
    let begin = || {
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        let (mut read_items, mut written_items) = (Vec::new(), Vec::new());
        let mut manager = None;
        // SAFETY: the header's contract.
        for item in unsafe { items(ranges, count) }? {
            // SAFETY: as above.
            let LeaseRange { buffer, offset, bytes, access, .. } = unsafe { args::read(item) }?;
            let (buffer, range) = (&registry::get(buffer)?.bytes, range(offset, bytes));
            manager.get_or_insert_with(|| buffer.manager().clone());
            let access = access_of(access)?;
            match access {
                Access::Read => reads.push(buffer.request(range)),
                Access::Overwrite => writes.push(buffer.request_overwrite(range)),
                _ => writes.push(buffer.request_mut(range)),
            }
            if access == Access::Read { &mut read_items } else { &mut written_items }.push(item);
        }
        let manager = manager.expect("there is at least one range");
        // SAFETY: the header's contract.
        let stream = unsafe { borrow(&manager, device, stream) }?;
        let (reading, writing) = manager.lease((reads, writes), &stream)?;
        let granted = reading.iter().chain(writing.iter().map(|lease| &**lease));
        for (item, lease) in read_items.into_iter().chain(written_items).zip(granted) {
            // SAFETY: `items` has checked that the item has this field.
            unsafe { (*item).address = lease.as_ptr().cast_mut().cast() };
        }
        Ok(keep(reading, writing))
    };
    // SAFETY: the header's contract.
    unsafe { returning(lease, "lease", begin) }
}

/// Ends a lease. Call it once the kernels are queued: it does not wait for them, and their pages are
/// reused only after they have run. The handle ends even if this fails.
#[unsafe(no_mangle)]
pub extern "C" fn um_lease_end(lease: *mut LeaseHandle) -> Status {
    guarded(|| {
        let Leases { reading, writing } = LEASES.take(lease)?;
        reading.into_iter().try_for_each(Lease::release)?;
        Ok(writing.into_iter().try_for_each(LeaseMut::release)?)
    })
}

/// Queues a copy between ranges of one manager that do not overlap. `device` and `stream` are as for
/// `um_lease_begin`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_copy(
    to: *mut BufferHandle,
    to_offset: usize,
    from: *mut BufferHandle,
    from_offset: usize,
    bytes: usize,
    device: c_int,
    stream: *mut c_void,
) -> Status {
    guarded(|| {
        let mut to = registry::get(to)?.bytes.slice_mut(range(to_offset, bytes))?;
        let from = registry::get(from)?.bytes.part(range(from_offset, bytes))?;
        // SAFETY: the header's contract.
        let stream = unsafe { borrow(from.manager(), device, stream) }?;
        Ok(to.copy_from(&from, &stream)?)
    })
}
