//! Rows by index: leases of a few rows of a table, and gathers.

use std::ffi::{c_int, c_void};
use std::slice;

use um::{Access, SharedBuffer};

use crate::args::{self, Growing, range, returning};
use crate::lease::{self, LeaseHandle};
use crate::registry::{self, BufferHandle};
use crate::status::{Failure, Outcome, Status, guarded};
use crate::view::access_of;

/// Some rows of a table in a buffer.
#[repr(C)]
pub struct RowList {
    /// `sizeof(um_rows)`.
    size: usize,
    /// The buffer that the table is in.
    buffer: *mut BufferHandle,
    /// The first byte of row 0. The table has as many whole rows as follow it.
    offset: usize,
    /// The length of a row.
    row_bytes: usize,
    /// The rows' numbers in host memory, in any order and with any repeats. They can be reused as
    /// soon as a call returns.
    indices: *const i64,
    /// How many there are.
    count: usize,
}

// SAFETY: six words, all of them numbers or raw pointers.
unsafe impl Growing for RowList {
    const NAME: &str = "um_rows";
    const FIRST_SIZE: usize = 48;
}

struct Picked<'a> {
    table: SharedBuffer<u8>,
    row_bytes: usize,
    rows: &'a [usize],
}

impl Picked<'_> {
    /// # Safety
    ///
    /// `list` is null or a `um_rows`, whose indices outlive the result.
    unsafe fn read(list: *const RowList) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let RowList { buffer, offset, row_bytes, indices, count, .. } =
            unsafe { args::read(list) }?;
        let bytes = &registry::get(buffer)?.bytes;
        if row_bytes == 0 || count.saturating_mul(row_bytes.max(8)) > isize::MAX as usize {
            return Err(Failure::invalid(format!(
                "there cannot be {count} rows of {row_bytes} bytes"
            )));
        }
        let table = bytes
            .part(range(offset, bytes.len().saturating_sub(offset) / row_bytes * row_bytes))?;
        if count == 0 {
            return Ok(Self { table, row_bytes, rows: &[] });
        }
        args::check_pointer(indices, "indices")?;
        // SAFETY: the caller's promise. A negative number becomes one that no table has.
        Ok(Self { table, row_bytes, rows: unsafe { slice::from_raw_parts(indices.cast(), count) } })
    }

    /// `to`, checked, as a pointer to room for the rows.
    fn output(&self, to: *mut c_void) -> Outcome<*mut u8> {
        if self.rows.is_empty() {
            return Ok(std::ptr::dangling_mut());
        }
        args::check_pointer(to, "to").map(|()| to.cast())
    }
}

/// Leases only the listed rows, for `UM_READ` or `UM_WRITE`, and gives the `address` of row 0.
/// Kernels index the table as usual, and may touch only those rows. Pages of which little is asked
/// are used in place, and move to the device once they are asked for more than those that are there.
/// The other arguments are as for `um_lease_begin`, and `um_lease_end` ends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_lease_rows(
    rows: *const RowList,
    access: c_int,
    device: c_int,
    stream: *mut c_void,
    lease: *mut *mut LeaseHandle,
    address: *mut *mut c_void,
) -> Status {
    // SAFETY: the header's contract, and `clear` has checked `address`.
    let begin = || unsafe {
        args::clear(address, "address")?;
        let Picked { table, row_bytes, rows } = Picked::read(rows)?;
        let stream = lease::borrow(table.manager(), device, stream)?;
        let (reading, writing) = match access_of(access.into())? {
            Access::Read => (vec![table.lease_rows(row_bytes, rows, &stream)?], vec![]),
            Access::Write => (vec![], vec![table.lease_rows_mut(row_bytes, rows, &stream)?]),
            _ => return Err(Failure::invalid("rows are leased for UM_READ or UM_WRITE")),
        };
        address.write(table.device_ptr(stream.device())?.cast());
        Ok(lease::keep(reading, writing))
    };
    // SAFETY: the header's contract.
    unsafe { returning(lease, "lease", begin) }
}

/// Queues a copy of the listed rows, in their order, to `to`: any memory of the device apart from the
/// table, such as `cudaMalloc`'s or a range under a write lease on this stream. The device sorts the
/// rows first, which makes those in host memory much faster to read. `device` and `stream` are as for
/// `um_lease_begin`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_gather(
    rows: *const RowList,
    to: *mut c_void,
    device: c_int,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the header's contract.
    guarded(|| unsafe {
        let picked = Picked::read(rows)?;
        let stream = lease::borrow(picked.table.manager(), device, stream)?;
        Ok(picked.table.gather_to_ptr(
            picked.row_bytes,
            picked.rows,
            picked.output(to)?,
            &stream,
        )?)
    })
}

/// Copies the listed rows, in their order, to ordinary host memory, after waiting for the kernels
/// that write them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn um_read_rows(rows: *const RowList, to: *mut c_void) -> Status {
    // SAFETY: the header's contract, and `read` has checked the size.
    guarded(|| unsafe {
        let picked = Picked::read(rows)?;
        let out =
            slice::from_raw_parts_mut(picked.output(to)?, picked.rows.len() * picked.row_bytes);
        Ok(picked.table.read_rows(picked.row_bytes, picked.rows, out)?)
    })
}
