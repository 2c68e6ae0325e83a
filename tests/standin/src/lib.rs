//! A strict stand-in for the CUDA driver, over host memory, for tests.
//!
//! Queued work runs only when something waits for it, so a missing fence shows as wrong bytes. New
//! memory holds [`POISON`]. What `cuda.h` forbids is refused and recorded as a violation.
//!
//! ```
//! let driver = um_standin::session("devices=1,memory=64MiB");
//! um_standin::register_kernel("fill", &[8, 4], |launch| {
//!     launch.write(launch.param(0), &[launch.param::<u32>(1); 16])
//! });
//! // Use cudarc here: it finds the stand-in, even where a real driver is installed.
//! driver.assert_clean();
//! ```
//!
//! Other processes load it from [`library_dir`]. The README beside this crate lists the settings.

mod code;
mod config;
mod control;
mod driver;
mod loader;

pub use code::Code;
pub use control::{Call, Failure, Session, Shared, Usage, Wait, register_kernel, session, shared};
pub use driver::kernel::{Fault, Launch};
pub use loader::{compile_c, install, install_without, library_dir, library_dir_without};

/// The byte that fills new and discarded memory.
pub const POISON: u8 = 0xA5;
