//! What the operating system does to a process: its limits, and forks.

mod fork;
mod memory;

pub use fork::{Process, ProcessLock};
pub use memory::{arena_bytes, available, limits_in_force, refused, total, vec_for};
pub(crate) use memory::{check_room, is_limited};

/// Whether `UM_NO_MANAGED` is set, which keeps um from allocating CUDA managed memory.
pub fn forbids_managed_memory() -> bool {
    std::env::var_os("UM_NO_MANAGED").is_some_and(|set| !set.is_empty() && set != "0")
}
