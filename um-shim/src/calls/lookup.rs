//! `cuGetProcAddress`, through which the CUDA runtime and most libraries find the driver's calls.

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::Relaxed;

use super::Call;
use super::table::{FORMS, NEWEST_VERSION};
use crate::abi::{Code, Outcome};
use crate::driver::real;
use crate::process::INTERCEPTED;
use crate::summary::say;

const PER_THREAD_FLAG: u64 = 2;

/// One form of a call.
pub struct Form {
    pub name: &'static str,
    /// The first CUDA version in which the name means this form.
    pub since: i32,
    /// Our function for the legacy default stream, and for the per-thread one if that differs.
    pub functions: &'static [fn() -> usize],
}

/// Puts our function in place of the one that the driver finds.
///
/// # Safety
///
/// The pointers are valid, as the call requires.
pub unsafe fn find(
    call: &Call,
    name: *const c_char,
    out: *mut usize,
    version: i32,
    flags: u64,
) -> Outcome {
    INTERCEPTED.store(true, Relaxed);
    call.pass()?;
    // SAFETY: the driver has used both pointers.
    let (text, found) = unsafe { (CStr::from_ptr(name).to_string_lossy(), &mut *out) };
    let forms = FORMS.iter().filter(|form| form.name == text && form.since <= version);
    let Some(form) = forms.max_by_key(|form| form.since).filter(|_| *found != 0) else {
        return Ok(());
    };
    if version > NEWEST_VERSION {
        let mut known = 0;
        let look_up = real!(cuGetProcAddress(*const c_char, *mut usize, i32, u64));
        // SAFETY: as above, and the other pointer is to a local.
        unsafe { look_up(name, &mut known, NEWEST_VERSION, flags) }.result()?;
        if known != *found {
            say(format_args!("{text} is refused: its form in CUDA {version} is newer than um"));
            *found = refused as *const () as usize;
            return Ok(());
        }
    }
    let per_thread = flags & PER_THREAD_FLAG != 0;
    *found = form.functions[if per_thread { form.functions.len() - 1 } else { 0 }]();
    Ok(())
}

extern "C" fn refused() -> Code {
    Code::NOT_SUPPORTED
}
