//! The CUDA back ends of um.
//!
//! This crate is internal, and may change in any release. Programs use `um::cuda`.
//!
//! Nothing is loaded until a back end is opened, and a
//! missing or old driver is an error value.

mod call;
mod context;
mod driver;
mod gather;
mod home;
mod interop;
mod kernels;
mod managed;
mod probe;
mod profile;
mod ring;
mod stall;
mod stream;
mod vmm;

pub use call::safely;
pub use context::warm_up;
pub use cudarc;
pub use interop::{CudaLease, CudaLeaseMut, IntoCuda, cudarc_stream, wrap_stream};
pub use managed::{ManagedBackend, RangeAttributes, range_attributes};
pub use probe::{DeviceProbe, Probe, probe};
pub use vmm::CudaBackend;
