//! What the operating system does to a process: its limits, and forks.

mod fork;
mod memory;

pub use fork::{Process, ProcessLock};
pub use memory::{arena_bytes, available, limits_in_force, refused, total, vec_for};
