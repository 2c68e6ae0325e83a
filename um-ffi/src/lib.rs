//! The C interface of um, and its allocator hooks for PyTorch and CuPy.

mod handle;
pub mod hooks;
mod registry;
mod status;
