//! Leases that exported tensors can keep open, and that other streams can join.
//!
//! A lease ends when it has been released and its last export has gone. Its fence then covers the
//! work of every stream that joined it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::prelude::*;
use um::{Access, Error, SharedBuffer, Stream};

use crate::dlpack::{self, Layout};
use crate::manager::Home;
use crate::{detached, exception};

pub(crate) enum Open {
    Read(um::Lease<'static, u8>),
    Write(um::LeaseMut<'static, u8>),
}

pub(crate) struct Held {
    open: Option<Open>,
    stream: Stream,
    joined: Mutex<Vec<Stream>>,
    /// Whether streams that we cannot name, or cannot keep alive, may use it.
    used_anywhere: AtomicBool,
    /// The Python objects that own its streams.
    owners: Mutex<Vec<Py<PyAny>>>,
    home: Arc<Home>,
}

fn order(first: &Stream, then: &Stream) -> um::Result<()> {
    then.queue().wait(&first.queue().record()?)
}

impl Held {
    /// Makes it end after the work of another stream, which is never destroyed.
    pub fn outlast(&self, handle: u64) -> um::Result<()> {
        let other = self.home.stream(self.stream.device().0, handle, true)?;
        self.joined.lock().push(other);
        Ok(())
    }

    fn end(&mut self) -> um::Result<()> {
        let Some(open) = self.open.take() else { return Ok(()) };
        let fenced = match *self.used_anywhere.get_mut() {
            true => self.home.manager.synchronize(),
            false => self.joined.get_mut().iter().try_for_each(|other| order(other, &self.stream)),
        };
        match (fenced, open) {
            (Ok(()), Open::Read(lease)) => lease.release(),
            (Ok(()), Open::Write(lease)) => lease.release(),
            // Kernels may still be using it, so it stays open for good.
            (Err(error), open) => {
                std::mem::forget(open);
                Err(error)
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Nobody is left to tell, and the manager's next call meets the same failure.
        let _ = self.end();
    }
}

#[pyclass(frozen, module = "um._core")]
pub(crate) struct Lease {
    held: Mutex<Option<Arc<Held>>>,
    address: usize,
}

impl Lease {
    pub fn open(
        bytes: &SharedBuffer<u8>,
        access: Access,
        home: Arc<Home>,
        stream: &Stream,
    ) -> um::Result<Self> {
        let manager = &home.manager;
        let open = match access {
            Access::Write => Open::Write(manager.lease(bytes.request_mut(..), stream)?),
            Access::Overwrite => Open::Write(manager.lease(bytes.request_overwrite(..), stream)?),
            _ => Open::Read(manager.lease(bytes.request(..), stream)?),
        };
        Ok(Self::holding(open, home, stream))
    }

    pub fn holding(open: Open, home: Arc<Home>, stream: &Stream) -> Self {
        let address = match &open {
            Open::Read(lease) => lease.as_ptr(),
            Open::Write(lease) => lease.as_ptr(),
        } as usize;
        let (joined, used_anywhere, owners) = Default::default();
        let held =
            Held { open: Some(open), stream: stream.clone(), joined, used_anywhere, owners, home };
        Self { held: Mutex::new(Some(Arc::new(held))), address }
    }

    fn held(&self) -> PyResult<Arc<Held>> {
        let held = self.held.lock().clone();
        held.ok_or_else(|| exception(Error::invalid("the lease has ended; take a new one")))
    }
}

#[pymethods]
impl Lease {
    #[getter]
    fn address(&self) -> PyResult<usize> {
        self.held().map(|_| self.address)
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let held = self.held.lock().take();
        detached(py, || held.and_then(Arc::into_inner).map_or(Ok(()), |mut held| held.end()))
    }

    /// Keeps an object alive until the lease has ended.
    fn keep(&self, owner: Py<PyAny>) -> PyResult<()> {
        self.held().map(|held| held.owners.lock().push(owner))
    }

    /// Makes another stream wait for the work on the lease's own. If that stream is `kept` alive,
    /// the lease ends after its work too; if not, after all of the device's.
    fn join(&self, py: Python<'_>, handle: u64, kept: bool) -> PyResult<()> {
        let held = self.held()?;
        detached(py, || {
            let other = held.home.stream(held.stream.device().0, handle, false)?;
            order(&held.stream, &other)?;
            match kept {
                true => held.joined.lock().push(other),
                false => held.used_anywhere.store(true, Relaxed),
            }
            Ok(())
        })
    }

    /// Lets `record_stream` find the lease from a tensor whose storage starts at `address`.
    fn note_export(&self, address: usize) -> PyResult<()> {
        self.held().map(|held| crate::exports::note(address, &held))
    }

    /// Makes the lease wait for the whole device when it ends.
    fn outlast_device(&self) -> PyResult<()> {
        self.held().map(|held| held.used_anywhere.store(true, Relaxed))
    }

    /// A DLPack capsule. One that `holds` the lease keeps it open until its deleter runs.
    fn dlpack<'py>(
        &self,
        py: Python<'py>,
        layout: Layout,
        versioned: bool,
        holds: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let held = self.held()?;
        let read_only = matches!(held.open, Some(Open::Read(_)));
        dlpack::capsule(py, self.address, layout, versioned, read_only, holds.then_some(held))
    }
}
