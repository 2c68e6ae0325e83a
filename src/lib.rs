//! Buffers larger than the GPU, paged under a hard budget and a policy of your choice.

mod dataset;

pub use dataset::{Dataset, Element};
pub use um_core::{Error, ErrorKind, Result, parse_size, policy, prefetch};
