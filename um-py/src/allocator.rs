//! An allocation hook for PyTorch that asks Python code for the memory.
//!
//! A ctypes callback would not do: when Ctrl-C interrupts one, it returns an undefined pointer.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

static ALLOCATE: OnceLock<Py<PyAny>> = OnceLock::new();

extern "C" fn hook(size: usize, ordinal: c_int, stream: *mut c_void) -> *mut c_void {
    let asked = Python::try_attach(|py| {
        let answer = ALLOCATE.get()?.bind(py).call1((size, ordinal));
        match answer.and_then(|address| address.extract::<Option<usize>>()) {
            Ok(address) => return Some(address.unwrap_or(0) as *mut c_void),
            // SAFETY: it only marks the signal as pending, for Python's next check to raise again.
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => unsafe {
                pyo3::ffi::PyErr_SetInterrupt();
            },
            Err(error) => error.write_unraisable(py, None),
        }
        None
    });
    asked.flatten().unwrap_or_else(|| um_ffi::hooks::um_torch_alloc(size, ordinal, stream))
}

/// The address of a hook that calls `allocate(size, ordinal)`, the first one given, for an address
/// or None. If that raises, the hook allocates as `um_torch_alloc` does.
#[pyfunction]
pub(crate) fn torch_hook(allocate: Py<PyAny>) -> usize {
    ALLOCATE.get_or_init(|| allocate);
    hook as *const () as usize
}
