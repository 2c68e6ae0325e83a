//! Arguments from C: results by pointer, strings, device numbers and structs that begin with their
//! size. Whatever can be checked is checked before a call changes anything.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use um::Device;

use crate::status::{Failure, Outcome, Status, UM_ERROR_UNSUPPORTED, guarded};

/// No struct will grow to this, so a larger size is a field that was never set.
const MAX_STRUCT_BYTES: usize = 1024;

pub(crate) fn check_pointer<T>(pointer: *const T, name: &str) -> Outcome {
    if pointer.is_null() || !pointer.is_aligned() {
        return Err(Failure::invalid(format!("the argument `{name}` is null or misaligned")));
    }
    Ok(())
}

/// Stores zero or null in a result, which is what it holds if the call fails.
///
/// # Safety
///
/// `out` is null or writable.
pub(crate) unsafe fn clear<T: Default>(out: *mut T, name: &str) -> Outcome {
    // SAFETY: the caller's promise, and it is aligned and not null.
    check_pointer(out, name).map(|()| unsafe { out.write(T::default()) })
}

/// Runs a call that has one result.
///
/// # Safety
///
/// `out` is null or writable.
pub(crate) unsafe fn returning<T: Default>(
    out: *mut T,
    name: &str,
    body: impl FnOnce() -> Outcome<T>,
) -> Status {
    // SAFETY: the caller's promise, and `clear` refuses null.
    guarded(|| unsafe { clear(out, name).and_then(|()| body()).map(|value| out.write(value)) })
}

/// # Safety
///
/// `text` is null or a C string that lives for `'a`.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

pub(crate) fn path(text: &CStr) -> &Path {
    OsStr::from_bytes(text.to_bytes()).as_ref()
}

pub(crate) fn device(index: c_int) -> Outcome<Device> {
    let known = usize::try_from(index).map(Device);
    known.map_err(|_| Failure::invalid(format!("there is no device {index}; they count from 0")))
}

/// A sum that overflows is past the end of every buffer.
pub(crate) fn range(offset: usize, bytes: usize) -> Range<usize> {
    offset..offset.saturating_add(bytes)
}

/// A struct that may grow at its end in later releases.
///
/// # Safety
///
/// It is `repr(C)`, starts with its size as a `usize`, has no padding, and is valid as all zeros.
pub(crate) unsafe trait Growing: Sized {
    const NAME: &str;
    /// Its size in the first release that had it.
    const FIRST_SIZE: usize;
}

/// The size that the caller's header gave the struct.
///
/// # Safety
///
/// `at` is null, or points to as many bytes as its first field says.
pub(crate) unsafe fn declared_size<T: Growing>(at: *const T) -> Outcome<usize> {
    check_pointer(at, T::NAME)?;
    // SAFETY: the caller's promise, and the trait's.
    let size = unsafe { at.cast::<usize>().read() };
    if !(T::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&size) || !size.is_multiple_of(align_of::<T>())
    {
        let name = T::NAME;
        return Err(Failure::invalid(format!("{name}.size is {size}; set it to sizeof({name})")));
    }
    Ok(size)
}

/// Reads a struct of any release. Fields that the caller lacks are zero, and those that we lack must be.
///
/// # Safety
///
/// As for [`declared_size`], and the bytes are initialised.
pub(crate) unsafe fn read<T: Growing>(at: *const T) -> Outcome<T> {
    // SAFETY: the caller's promise.
    let given = unsafe { std::slice::from_raw_parts(at.cast::<u8>(), declared_size(at)?) };
    let (known, newer) = given.split_at(given.len().min(size_of::<T>()));
    if newer.iter().any(|byte| *byte != 0) {
        let message = format!("{} sets fields that are newer than this library", T::NAME);
        return Err(Failure::new(UM_ERROR_UNSUPPORTED, message));
    }
    // SAFETY: zeros are a valid `T`, and `known` is no longer than one.
    unsafe {
        let mut value: T = std::mem::zeroed();
        (&raw mut value).cast::<u8>().copy_from(known.as_ptr(), known.len());
        Ok(value)
    }
}

/// Runs a call that fills a struct of any release. Its size stays, and fields that we lack get zero.
///
/// # Safety
///
/// As for [`declared_size`], and the bytes are writable.
pub(crate) unsafe fn filling<T: Growing>(out: *mut T, body: impl FnOnce() -> Outcome<T>) -> Status {
    guarded(|| {
        // SAFETY: the caller's promise.
        let size = unsafe { declared_size(out) }?;
        let value = body()?;
        // SAFETY: every write is within the `size` bytes.
        unsafe {
            out.cast::<u8>().write_bytes(0, size);
            out.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
            out.cast::<usize>().write(size);
        }
        Ok(())
    })
}
