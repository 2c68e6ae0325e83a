//! What `um exec` and its library (the crate `um-shim`) share, and the start of the program.
//!
//! This crate is internal, and may change in any release.

mod counts;
mod folder;
mod outputs;
mod settings;
mod start;

use std::ffi::CStr;

pub use counts::{Counts, Waited};
pub use outputs::Outputs;
pub use settings::Settings;
pub use start::{NotStarted, start};

/// The name by which the library finds the real driver, beside itself.
pub const DRIVER_LINK: &CStr = c"libum-driver.so";
