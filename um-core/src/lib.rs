//! The paging engine, policies and buffers of um. Programs use it through the `um` crate.

pub mod backend;
mod error;
mod place;
pub mod policy;
pub mod prefetch;
mod size;

pub use error::{Error, ErrorKind, Result};
pub use place::{Advice, Device, Location};
pub use size::{format_size, parse_size};
