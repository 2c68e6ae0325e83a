//! The paging engine, policies and buffers of um. Programs use it through the `um` crate.
//!
//! This crate is internal. What `um` and `um-lab` re-export is stable under their names. The rest,
//! such as `backend`, `engine`, `host`, `program`, `record`, `Config` and `Choice`, may change in any release.

pub mod backend;
mod buffer;
pub mod cache;
pub mod density;
mod disk;
pub mod engine;
mod error;
pub mod host;
mod manager;
mod pack;
mod place;
pub mod policy;
pub mod prefetch;
pub mod program;
pub mod record;
mod size;
mod sorted;
mod span_map;
mod stats;

pub use backend::Stream;
pub use buffer::{
    Chunks, ChunksMut, Lease, LeaseMut, ManagedBuffer, ManagedSlice, Pitched, Request, RequestMut,
    Requests, SharedBuffer, SubSlice, SubSliceMut, View, ViewMut,
};
pub use disk::SpillFile;
pub use error::{Error, ErrorKind, Result};
pub use manager::{Choice, Config, Manager};
pub use pack::Pack;
pub use place::{Access, Advice, Device, Location, Residence};
pub use size::{format_size, parse_size};
pub use stats::{Event, EventKind, Stats, Waits};
