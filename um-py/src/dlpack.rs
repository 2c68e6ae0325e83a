//! DLPack capsules, in the versioned form of 1.0 and the form before it.
//!
//! A consumer renames the capsule and calls the deleter later, on any thread, with or without the
//! interpreter's lock. A capsule that nobody took calls the deleter itself.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::lease::Held;

const READ_ONLY: u64 = 1;

/// Device type and ordinal, type code and bits, offset in bytes, shape, and strides in items.
#[derive(FromPyObject)]
pub(crate) struct Layout((i32, i32), (u8, u8), usize, Vec<i64>, Vec<i64>);

#[repr(C)]
struct Tensor {
    data: usize,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Export<Self>),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Export<Self>),
    flags: u64,
    tensor: Tensor,
}

trait Header {
    const NAME: &'static CStr;
}

impl Header for Unversioned {
    const NAME: &'static CStr = c"dltensor";
}

impl Header for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";
}

/// The header comes first, so the consumer's pointer to it is a pointer to the whole.
#[repr(C)]
struct Export<H> {
    header: H,
    _owned: (Layout, Option<Arc<Held>>),
}

unsafe extern "C" fn delete<H>(export: *mut Export<H>) {
    // SAFETY: it came from `Box::into_raw`, and DLPack calls a deleter once.
    drop(unsafe { Box::from_raw(export) });
}

unsafe extern "C" fn destroy<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the live capsule. While it has its first name, it owns the export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) == 1 {
            delete::<H>(ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()).cast());
        }
    }
}

fn wrap<H: Header>(py: Python<'_>, export: Export<H>) -> PyResult<Bound<'_, PyAny>> {
    let export = Box::into_raw(Box::new(export));
    // SAFETY: the name is static, and the export is the capsule's unless making that fails.
    unsafe {
        let capsule = ffi::PyCapsule_New(export.cast(), H::NAME.as_ptr(), Some(destroy::<H>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(export))
    }
}

pub(crate) fn capsule(
    py: Python<'_>,
    address: usize,
    layout: Layout,
    versioned: bool,
    read_only: bool,
    held: Option<Arc<Held>>,
) -> PyResult<Bound<'_, PyAny>> {
    let Layout(device, (code, bits), offset, ref shape, ref strides) = layout;
    assert_eq!(shape.len(), strides.len());
    let tensor = Tensor {
        // Consumers differ on `byte_offset`, and all accept an offset in the pointer.
        data: address + offset,
        device: device.into(),
        ndim: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let (context, _owned) = (std::ptr::null_mut(), (layout, held));
    if versioned {
        let flags = if read_only { READ_ONLY } else { 0 };
        let header = Versioned { version: [1, 0], context, deleter: delete, flags, tensor };
        wrap(py, Export { header, _owned })
    } else {
        wrap(py, Export { header: Unversioned { tensor, context, deleter: delete }, _owned })
    }
}
