//! An allocation hook for PyTorch that asks Python code for the memory.
//!
//! A ctypes callback would not do: when a signal's handler raises in one, it returns an undefined
//! pointer. No exception can pass through PyTorch either, so each is raised again after the hook.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use pyo3::prelude::*;

static ALLOCATE: OnceLock<Py<PyAny>> = OnceLock::new();

extern "C" fn hook(size: usize, ordinal: c_int, stream: *mut c_void) -> *mut c_void {
    let asked = Python::try_attach(|py| {
        let answer = ALLOCATE.get()?.bind(py).call1((size, ordinal));
        let address = answer.and_then(|address| address.extract::<Option<usize>>());
        let address = address.map_err(|error| raise_later(py, error)).ok()?;
        Some(address.unwrap_or(0) as *mut c_void)
    });
    asked.flatten().unwrap_or_else(|| um_ffi::hooks::um_torch_alloc(size, ordinal, stream))
}

/// Raises it where a signal's handler would next run. That is on the main thread, so another
/// thread's error, which is no handler's, is only printed.
fn raise_later(py: Python<'_>, error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: it is the box below, and Python makes a pending call once, with its lock held.
        let (error, py) =
            unsafe { (Box::from_raw(error.cast::<PyErr>()), Python::assume_attached()) };
        error.restore(py);
        -1
    }
    let error = Box::into_raw(Box::new(error));
    // SAFETY: the box goes to `raise` if the call is queued, and otherwise comes back here.
    unsafe {
        if libc::syscall(libc::SYS_gettid) != libc::c_long::from(libc::getpid())
            || pyo3::ffi::Py_AddPendingCall(Some(raise), error.cast()) != 0
        {
            Box::from_raw(error).write_unraisable(py, None);
        }
    }
}

/// The address of a hook that calls `allocate(size, ordinal)`, the first one given, for an address
/// or None. If that raises, the hook allocates as `um_torch_alloc` does.
#[pyfunction]
pub(crate) fn torch_hook(allocate: Py<PyAny>) -> usize {
    ALLOCATE.get_or_init(|| allocate);
    hook as *const () as usize
}
