//! Host access to buffers: views, and copies to and from ordinary memory.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::slice;

use um::Access;

use crate::args::{self, range, returning};
use crate::handle::Table;
use crate::registry::{self, BufferHandle};
use crate::status::{Failure, Outcome, Status, guarded};

/// The range is only read, so its pages stay clean.
pub const UM_READ: c_int = 1;
/// The range is read and written.
pub const UM_WRITE: c_int = 2;
/// The range is replaced: nothing is copied, and it starts as zeros.
pub const UM_OVERWRITE: c_int = 3;

/// The host's right to use a range.
pub struct ViewHandle {}

static VIEWS: Table<ViewHandle, Box<dyn Any + Send + Sync>> = Table::new("view");

pub(crate) fn access_of(number: i64) -> Outcome<Access> {
    match number.try_into() {
        Ok(UM_READ) => Ok(Access::Read),
        Ok(UM_WRITE) => Ok(Access::Write),
        Ok(UM_OVERWRITE) => Ok(Access::Overwrite),
        _ => Err(Failure::invalid(format!(
            "the access {number} is not UM_READ, UM_WRITE or UM_OVERWRITE"
        ))),
    }
}

/// Opens a range on the host, after waiting for the kernels that use it. `data` is valid until
/// `um_view_end`, for system calls too, and must not be written under `UM_READ`. The view of a file
/// is a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_view_begin(
    buffer: *mut BufferHandle,
    offset: usize,
    bytes: usize,
    access: c_int,
    view: *mut *mut ViewHandle,
    data: *mut *mut c_void,
) -> Status {
    let open = || {
        let (buffer, range) = (registry::get(buffer)?, range(offset, bytes));
        let mut writable = match access_of(access.into())? {
            Access::Read => {
                let view = buffer.bytes.read(range)?;
                return Ok((view.as_ptr().cast_mut(), VIEWS.insert(Box::new(view))));
            }
            Access::Overwrite => buffer.bytes.overwrite(range)?,
            _ => buffer.bytes.write(range)?,
        };
        Outcome::Ok((writable.as_mut_ptr(), VIEWS.insert(Box::new(writable))))
    };
    // SAFETY: the header's contract, and `clear` has checked `data`.
    unsafe {
        returning(view, "view", || {
            args::clear(data, "data")?;
            let (start, handle) = open()?;
            data.write(start.cast());
            Ok(handle)
        })
    }
}

/// Ends a view.
#[unsafe(no_mangle)]
pub extern "C" fn um_view_end(view: *mut ViewHandle) -> Status {
    guarded(|| VIEWS.take(view).map(drop))
}

/// Copies a range to host memory, after waiting for the kernels that write it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_read(
    buffer: *mut BufferHandle,
    offset: usize,
    bytes: usize,
    to: *mut c_void,
) -> Status {
    guarded(|| {
        let part = registry::get(buffer)?.bytes.part(range(offset, bytes))?;
        if bytes > 0 {
            args::check_pointer(to, "to")?;
            // SAFETY: the header's contract.
            part.copy_to_slice(unsafe { slice::from_raw_parts_mut(to.cast(), bytes) })?;
        }
        Ok(())
    })
}

/// Replaces a range with a copy of host memory, after waiting for the kernels that use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_write(
    buffer: *mut BufferHandle,
    offset: usize,
    bytes: usize,
    from: *const c_void,
) -> Status {
    guarded(|| {
        let mut part = registry::get(buffer)?.bytes.slice_mut(range(offset, bytes))?;
        if bytes > 0 {
            args::check_pointer(from, "from")?;
            // SAFETY: the header's contract.
            part.copy_from_slice(unsafe { slice::from_raw_parts(from.cast(), bytes) })?;
        }
        Ok(())
    })
}
