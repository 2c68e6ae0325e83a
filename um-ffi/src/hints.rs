//! Saying where ranges should be: prefetching, eviction, discarding and advice.

use std::ffi::c_int;

use um::{Advice, Location, SubSliceMut};

use crate::args::{self, range};
use crate::registry::{self, BufferHandle};
use crate::status::{Failure, Outcome, Status, guarded};

/// A location that is not a device. It equals CUDA's `cudaCpuDeviceId`.
pub const UM_HOST: c_int = -1;

/// Readers get copies of their own, which a write collapses. The location is ignored.
pub const UM_ADVISE_READ_MOSTLY: c_int = 1;
/// On a device, the pages are evicted last. On `UM_HOST`, devices use them from host memory.
pub const UM_ADVISE_PREFERRED_LOCATION: c_int = 2;
/// The device uses the pages from host memory unless they are already on it.
pub const UM_ADVISE_ACCESSED_BY: c_int = 3;
/// The pages move to the device now and stay. They count against its budget.
pub const UM_ADVISE_PIN: c_int = 4;

fn location_of(number: c_int) -> Outcome<Location> {
    if number == UM_HOST { Ok(Location::Host) } else { args::device(number).map(Location::Device) }
}

fn advice_of(number: c_int, location: c_int) -> Outcome<Advice> {
    Ok(match number {
        UM_ADVISE_READ_MOSTLY => Advice::ReadMostly,
        UM_ADVISE_PREFERRED_LOCATION => Advice::PreferredLocation(location_of(location)?),
        UM_ADVISE_ACCESSED_BY => Advice::AccessedBy(args::device(location)?),
        UM_ADVISE_PIN => Advice::Pin(args::device(location)?),
        _ => return Err(Failure::invalid(format!("{number} is not a UM_ADVISE_ number"))),
    })
}

fn on_range(
    buffer: *mut BufferHandle,
    offset: usize,
    bytes: usize,
    act: impl FnOnce(SubSliceMut<'static, u8>) -> Outcome,
) -> Status {
    guarded(|| act(registry::get(buffer)?.bytes.slice_mut(range(offset, bytes))?))
}

/// Starts bringing a range to a device, as far as the budget allows, or to `UM_HOST`.
#[unsafe(no_mangle)]
pub extern "C" fn um_prefetch(
    buffer: *mut BufferHandle,
    offset: usize,
    bytes: usize,
    location: c_int,
) -> Status {
    on_range(buffer, offset, bytes, |part| Ok(part.prefetch(.., location_of(location)?)?))
}

/// Starts taking a range's pages off every device, apart from those leased or pinned.
#[unsafe(no_mangle)]
pub extern "C" fn um_evict(buffer: *mut BufferHandle, offset: usize, bytes: usize) -> Status {
    on_range(buffer, offset, bytes, |part| Ok(part.evict(..)?))
}

/// Returns when the disk has a range of a writable file's buffer. For any other it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn um_flush(buffer: *mut BufferHandle, offset: usize, bytes: usize) -> Status {
    on_range(buffer, offset, bytes, |part| Ok(part.flush()?))
}

/// Makes a range read as zero with no copy, and frees the pages that it covers.
#[unsafe(no_mangle)]
pub extern "C" fn um_discard(buffer: *mut BufferHandle, offset: usize, bytes: usize) -> Status {
    on_range(buffer, offset, bytes, |mut part| Ok(part.discard(..)?))
}

/// Sets one of the `UM_ADVISE_` hints on every page that a range touches. It never changes data.
#[unsafe(no_mangle)]
pub extern "C" fn um_advise(
    buffer: *mut BufferHandle,
    offset: usize,
    bytes: usize,
    advice: c_int,
    location: c_int,
) -> Status {
    on_range(buffer, offset, bytes, |part| Ok(part.advise(.., advice_of(advice, location)?)?))
}

/// Unsets a hint.
#[unsafe(no_mangle)]
pub extern "C" fn um_unadvise(
    buffer: *mut BufferHandle,
    offset: usize,
    bytes: usize,
    advice: c_int,
    location: c_int,
) -> Status {
    on_range(buffer, offset, bytes, |part| Ok(part.unadvise(.., advice_of(advice, location)?)?))
}
