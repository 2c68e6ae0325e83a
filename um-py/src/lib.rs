//! `um._core`: um's buffers as bytes, for the Python package that gives them types and shapes.
//!
//! Every call that can wait releases the interpreter's lock, and no thread of a manager takes it.
//! `python/um/_core.pyi` lists what is here.

mod ahead;
mod allocator;
mod buffer;
mod dataset;
mod dlpack;
mod exports;
mod lease;
mod manager;
mod replay;
mod shortcut;
mod waiting;

use std::ops::Deref;
use std::path::PathBuf;

use pyo3::prelude::*;

use crate::waiting::detached;

/// Turns an error into the exception that `um._errors` has for its kind.
fn exception(error: um::Error) -> PyErr {
    Python::attach(|py| {
        let details = (format!("{:?}", error.kind()), error.to_string());
        let made =
            py.import("um._errors").and_then(|errors| errors.call_method1("of_kind", details));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// Part of a Python object whose drop may wait for the device, and so releases the lock.
struct Patient<T: Send>(Option<T>);

impl<T: Send> Patient<T> {
    fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Patient<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only by drop")
    }
}

impl<T: Send> Drop for Patient<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            Python::try_attach(|py| py.detach(|| drop(value)));
        }
    }
}

#[pyfunction]
fn parse_size(text: &str) -> PyResult<u64> {
    um::parse_size(text).map_err(exception)
}

#[pyfunction]
fn format_size(bytes: u64) -> String {
    um::format_size(bytes)
}

/// How much more host memory the process can take.
#[pyfunction]
fn host_room() -> u64 {
    um::host_room()
}

#[pyfunction]
fn policies() -> Vec<&'static str> {
    um::policy::names().collect()
}

#[pyfunction]
fn prefetchers() -> Vec<&'static str> {
    um::prefetch::names().collect()
}

/// A tensor's name, type and shape, its first byte in the file, and the one after its last.
type Tensor = (String, String, Vec<usize>, u64, u64);

#[pyfunction]
fn safetensors(py: Python<'_>, path: PathBuf) -> PyResult<Vec<Tensor>> {
    let listed = detached(py, || um::Dataset::safetensors(&path))?.into_iter();
    Ok(listed.map(|(name, kind, shape, at)| (name, kind, shape, at.start, at.end)).collect())
}

/// Runs the `um` command, and gives its exit status.
#[pyfunction]
fn command(arguments: Vec<std::ffi::OsString>) -> u8 {
    um_cli::main(arguments)
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::{
        allocator::torch_hook,
        buffer::{Buffer, View},
        command,
        dataset::{Dataset, find_shards},
        exports::record_stream,
        format_size, host_room,
        lease::Lease,
        manager::Manager,
        parse_size, policies, prefetchers,
        replay::replay,
        safetensors,
        shortcut::{Operand, Shortcut},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
