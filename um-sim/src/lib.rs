//! The simulator back end of um: real page faults and real copies, with no GPU.
//!
//! Host pages and device frames live in memory files. Each has a private alias, which copies and
//! host views use, and is mapped where the engine says: into a device's *window* for leased
//! kernels, and at the *unified address* for raw pointers. An access to a page that is elsewhere
//! raises `SIGSEGV`, and waits while a service thread runs the engine. Kernels are closures on
//! stream threads.
//!
//! This crate is internal, and may change in any release. Programs use `um::sim`.

mod access;
mod backend;
mod keys;
mod launch;
mod limits;
mod mailbox;
mod options;
mod packing;
mod progress;
mod region;
mod registry;
mod service;
mod signal;
mod steps;
mod store;
mod stream;
mod sys;
mod table;
#[cfg(test)]
mod tests;

pub use backend::SimBackend;
pub use launch::{KernelArgs, launch};
pub use options::SimOptions;
