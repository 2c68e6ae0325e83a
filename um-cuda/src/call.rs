//! Calling the driver, and turning its result codes into errors.
//!
//! cudarc gives each function's parameters. Its own wrappers are not used: they return an enum of
//! the codes of one CUDA version, and a newer driver's code in that enum is undefined behaviour.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};
use um_core::{Error, ErrorKind, Result};

use crate::driver::symbol;

/// A `CUresult`, of any driver.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Code(u32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const NOT_FOUND: Self = Self(500);
    pub const NOT_READY: Self = Self(600);
    pub const NOT_SUPPORTED: Self = Self(801);
    pub const STREAM_CAPTURE_IMPLICIT: Self = Self(906);
}

/// Calls a driver function, and gives its [`Code`].
macro_rules! raw {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::call::{Code, Export, Signature};
        static EXPORT: Export = Export::new(concat!(stringify!($function), "\0"));
        let like: unsafe fn($($crate::call::any!($argument)),*) -> _ =
            ::cudarc::driver::sys::$function;
        match EXPORT.address() {
            Some(address) => {
                let _relaxed = EXPORT.relax_capture();
                like.at(address)($($argument),*)
            }
            None => Code::NOT_FOUND,
        }
    }};
}

/// Calls a driver function, and gives an error that names it if it fails.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::call::check($crate::call::raw!($function($($argument),*)), stringify!($function))
    };
}

macro_rules! any {
    ($argument:expr) => {
        _
    };
}
pub(crate) use {any, cu, raw};

/// The type of one of cudarc's wrappers.
pub(crate) trait Signature: Sized {
    /// That of the driver's function.
    type Function;

    /// # Safety
    ///
    /// The address must be that of the function which this wraps.
    unsafe fn at(self, address: *mut c_void) -> Self::Function {
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&address) }
    }
}

macro_rules! signatures {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Signature for unsafe fn($($first, $($rest),*)?) -> CUresult {
            type Function = unsafe extern "C" fn($($first, $($rest),*)?) -> Code;
        }
        $(signatures!($($rest)*);)?
    };
}
signatures!(A B C D E F G H I J K);

/// A function of the driver, looked up at its first call.
pub(crate) struct Export {
    name: &'static CStr,
    address: OnceLock<usize>,
    may_disturb_capture: bool,
}

impl Export {
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
        let harmless = matches!(
            name.to_bytes(),
            b"cuCtxGetCurrent"
                | b"cuCtxSetCurrent"
                | b"cuDriverGetVersion"
                | b"cuEventRecord"
                | b"cuGetErrorName"
                | b"cuInit"
                | b"cuLaunchKernel"
                | b"cuMemcpyAsync"
                | b"cuStreamGetId"
                | b"cuStreamIsCapturing"
                | b"cuStreamWaitEvent"
                | b"cuThreadExchangeStreamCaptureMode"
        );
        Self { name, address: OnceLock::new(), may_disturb_capture: !harmless }
    }

    pub fn address(&self) -> Option<*mut c_void> {
        let address = *self.address.get_or_init(|| symbol(self.name).map_or(0, |at| at as usize));
        (address != 0).then_some(address as *mut c_void)
    }

    /// While any thread captures a graph in the default mode, a query, a wait or an allocation ends
    /// that capture, unless the calling thread says that its call has nothing to do with it.
    pub fn relax_capture(&self) -> Option<EarlierMode> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let relaxed = self.may_disturb_capture
            && unsafe { raw!(cuThreadExchangeStreamCaptureMode(&mut mode)) } == Code::SUCCESS;
        relaxed.then(|| EarlierMode(mode))
    }
}

/// Restores the thread's capture mode.
pub(crate) struct EarlierMode(CUstreamCaptureMode);

impl Drop for EarlierMode {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        unsafe { raw!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}

pub(crate) fn check(code: Code, call: &str) -> Result<()> {
    if code == Code::SUCCESS { Ok(()) } else { Err(error(code, call)) }
}

fn error(code: Code, call: &str) -> Error {
    let (name, mut kind) = (name(code), ErrorKind::Driver);
    match code.0 {
        2 if call == "cuMemAddressReserve" => {
            let limits = um_core::host::limits_in_force();
            let message = format!("the process is out of addresses: {call} gave {name}{limits}");
            return Error::new(ErrorKind::OutOfHostMemory, message);
        }
        2 => kind = ErrorKind::OutOfDeviceMemory,
        801 => kind = ErrorKind::Unsupported,
        // The driver has shut down, the hardware or a kernel has faulted, or the context was ended.
        4 | 214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911 => {
            let message = format!("the CUDA context is lost: {call} gave {name}");
            return Error::new(ErrorKind::DeviceLost, message);
        }
        _ => {}
    }
    Error::new(kind, format!("{call} failed with {name}"))
}

fn name(code: Code) -> String {
    type GetName = unsafe extern "C" fn(Code, *mut *const c_char) -> Code;
    let mut name = std::ptr::null();
    // SAFETY: that is the function's type, and the name that it gives is static.
    unsafe {
        let get = symbol(c"cuGetErrorName").map(|at| std::mem::transmute::<_, GetName>(at));
        match get.is_some_and(|get| get(code, &mut name) == Code::SUCCESS) {
            true => CStr::from_ptr(name).to_string_lossy().into(),
            false => format!("CUDA error {}", code.0),
        }
    }
}

/// The result of a call on cudarc's safe layer. Only the number of its code is looked at.
#[doc(hidden)]
pub fn safely<T>(result: Result<T, DriverError>, call: &str) -> Result<T> {
    // SAFETY: the enum is a `u32`. The compiler must not assume that it is one of its variants.
    let number = |cause: DriverError| unsafe { (&raw const cause.0).cast::<u32>().read_volatile() };
    result.map_err(|cause| error(Code(number(cause)), call))
}
