//! Error numbers, the last error's text, and the guard that keeps panics from crossing into C.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use um::{Error, ErrorKind};

/// `UM_OK`, or one of the `UM_ERROR_` numbers. They never change, and later releases may add more.
pub type Status = i32;

/// Success.
pub const UM_OK: Status = 0;
/// An argument, a setting or the content of a file is not acceptable.
pub const UM_ERROR_INVALID_INPUT: Status = 1;
/// A handle or an address is null, of another kind, already freed or not from this library.
pub const UM_ERROR_BAD_HANDLE: Status = 2;
/// A range lies outside its buffer.
pub const UM_ERROR_OUT_OF_BOUNDS: Status = 3;
/// The range is under an open lease or view that excludes this use.
pub const UM_ERROR_CONFLICT: Status = 4;
/// The buffer cannot be written.
pub const UM_ERROR_READ_ONLY: Status = 5;
/// The budget, or the card, cannot hold what must be on the device.
pub const UM_ERROR_OUT_OF_DEVICE_MEMORY: Status = 6;
/// A limit on host memory, pinned memory or mappings was reached.
pub const UM_ERROR_OUT_OF_HOST_MEMORY: Status = 7;
/// The back end cannot start on this machine.
pub const UM_ERROR_UNAVAILABLE: Status = 8;
/// The back end, the platform or this release lacks the operation.
pub const UM_ERROR_UNSUPPORTED: Status = 9;
/// A driver or system call failed. The data is intact, and the call can be repeated.
pub const UM_ERROR_DRIVER: Status = 10;
/// The device context is gone. Every later call reports this too.
pub const UM_ERROR_DEVICE_LOST: Status = 11;
/// A file could not be read or written, or changed while it backed a buffer.
pub const UM_ERROR_IO: Status = 12;
/// A fault in the library itself.
pub const UM_ERROR_INTERNAL: Status = 13;

/// A failed call, as C will see it.
#[derive(Debug)]
pub(crate) struct Failure {
    status: Status,
    message: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(UM_ERROR_INVALID_INPUT, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => UM_ERROR_INVALID_INPUT,
            ErrorKind::OutOfBounds => UM_ERROR_OUT_OF_BOUNDS,
            ErrorKind::Conflict => UM_ERROR_CONFLICT,
            ErrorKind::ReadOnly => UM_ERROR_READ_ONLY,
            ErrorKind::OutOfDeviceMemory => UM_ERROR_OUT_OF_DEVICE_MEMORY,
            ErrorKind::OutOfHostMemory => UM_ERROR_OUT_OF_HOST_MEMORY,
            ErrorKind::Unavailable => UM_ERROR_UNAVAILABLE,
            ErrorKind::Unsupported => UM_ERROR_UNSUPPORTED,
            ErrorKind::Driver => UM_ERROR_DRIVER,
            ErrorKind::DeviceLost => UM_ERROR_DEVICE_LOST,
            ErrorKind::Io => UM_ERROR_IO,
            // C can supply neither a policy nor a simulator kernel.
            _ => UM_ERROR_INTERNAL,
        };
        Self::new(status, error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a call, and turns its failure or panic into a number and a text.
pub(crate) fn guarded(body: impl FnOnce() -> Outcome) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Failure::new(UM_ERROR_INTERNAL, format!("internal error: {text}")))
    });
    let Err(Failure { status, message }) = outcome else { return UM_OK };
    let text = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // Destructors call us after the thread's variables have gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    status
}

/// The text of this thread's latest failure, if it has had one.
pub(crate) fn last_error() -> Option<String> {
    let text = LAST_ERROR.try_with(|last| last.borrow().to_string_lossy().into_owned());
    text.ok().filter(|text| !text.is_empty())
}

/// The text of this thread's latest failure, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn um_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_of_its_own_thread() {
        assert_eq!(guarded(|| panic!("a\0{}", 1)), UM_ERROR_INTERNAL);
        assert_eq!(guarded(|| Ok(())), UM_OK);
        assert_eq!(last_error().unwrap(), "internal error: a\\01");
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), None);
    }
}
