//! The C interface of um, and its allocator hooks for PyTorch and CuPy.
//!
//! The `libum` package links this as `libum.so` and `libum.a`. `include/um.h` is generated from these
//! sources, so the comments on exported items are written for C. The header's opening comment, kept
//! in `cbindgen.toml`, is the safety contract of every `unsafe` function here.
//!
//! The header is stable. As a Rust crate this one is internal, and may change in any release.

mod args;
mod buffer;
mod handle;
mod hints;
pub mod hooks;
mod lease;
mod manager;
mod registry;
mod rows;
mod stats;
mod status;
mod view;
