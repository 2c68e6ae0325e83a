//! Runs of managed bytes, and host views of them.

use std::borrow::Cow;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use um::{Access, Advice, Device, Error, Location, Residence, SharedBuffer};

use crate::lease::{Lease, Open};
use crate::manager::{Counters, Home, counters};
use crate::{Patient, detached, exception};

#[pyclass(frozen, module = "um._core")]
pub(crate) struct Buffer(Patient<(SharedBuffer<u8>, Arc<Home>)>);

/// An open host view. It ends when the last reference to it goes.
#[pyclass(frozen, module = "um._core")]
pub(crate) struct View {
    #[pyo3(get)]
    address: usize,
    _guard: Patient<Box<dyn Send + Sync>>,
}

fn access(mode: &str) -> um::Result<Access> {
    match mode {
        "read" => Ok(Access::Read),
        "write" => Ok(Access::Write),
        "overwrite" => Ok(Access::Overwrite),
        _ => Err(Error::invalid(format!("unknown mode {mode:?}; choose read, write or overwrite"))),
    }
}

/// Row numbers, from the bytes of an int64 array. A negative one becomes one that no table has.
fn row_numbers(bytes: &[u8]) -> Cow<'_, [usize]> {
    bytemuck::try_cast_slice(bytes)
        .map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
}

fn location(device: Option<usize>) -> Location {
    device.map_or(Location::Host, |device| Device(device).into())
}

fn advice(name: &str, device: Option<usize>) -> um::Result<Advice> {
    match (name, device.map(Device)) {
        ("read_mostly", _) => Ok(Advice::ReadMostly),
        ("preferred_location", _) => Ok(Advice::PreferredLocation(location(device))),
        ("accessed_by", Some(device)) => Ok(Advice::AccessedBy(device)),
        ("pin", Some(device)) => Ok(Advice::Pin(device)),
        ("accessed_by" | "pin", None) => {
            Err(Error::invalid(format!("the advice {name:?} takes a device, not the host")))
        }
        _ => Err(Error::invalid(format!(
            "unknown advice {name:?}; choose read_mostly, preferred_location, accessed_by or pin"
        ))),
    }
}

impl Buffer {
    pub fn new(bytes: SharedBuffer<u8>, home: Arc<Home>) -> Self {
        Self(Patient::new((bytes, home)))
    }

    pub fn bytes(&self) -> &SharedBuffer<u8> {
        let (bytes, _) = &*self.0;
        bytes
    }

    pub fn home(&self) -> &Arc<Home> {
        let (_, home) = &*self.0;
        home
    }
}

#[pymethods]
impl Buffer {
    #[getter]
    fn nbytes(&self) -> usize {
        self.bytes().len()
    }

    #[getter]
    fn read_only(&self) -> bool {
        self.bytes().is_read_only()
    }

    /// Where leases on a device show the first byte.
    fn address(&self, device: usize) -> PyResult<usize> {
        self.bytes().device_ptr(Device(device)).map(|first| first as usize).map_err(exception)
    }

    fn part(&self, start: usize, end: usize) -> PyResult<Self> {
        Ok(Self::new(self.bytes().part(start..end).map_err(exception)?, self.home().clone()))
    }

    fn view(&self, py: Python<'_>, mode: &str) -> PyResult<View> {
        let bytes = self.bytes();
        let writable = |mut view: um::ViewMut<'static, u8>| {
            (view.as_mut_ptr() as usize, Box::new(view) as Box<dyn Send + Sync>)
        };
        let (address, guard) = detached(py, || match access(mode)? {
            Access::Write => bytes.write(..).map(writable),
            Access::Overwrite => bytes.overwrite(..).map(writable),
            _ => bytes.read(..).map(|view| (view.as_ptr() as usize, Box::new(view) as _)),
        })?;
        Ok(View { address, _guard: Patient::new(guard) })
    }

    fn lease(
        &self,
        py: Python<'_>,
        mode: &str,
        device: usize,
        stream: u64,
        lasting: bool,
    ) -> PyResult<Lease> {
        detached(py, || {
            let stream = self.home().stream(device, stream, lasting)?;
            Lease::open(self.bytes(), access(mode)?, self.home().clone(), &stream)
        })
    }

    #[expect(clippy::too_many_arguments, reason = "those of `lease`, and the rows")]
    fn lease_rows(
        &self,
        py: Python<'_>,
        mode: &str,
        rows: &[u8],
        row_bytes: usize,
        device: usize,
        stream: u64,
        lasting: bool,
    ) -> PyResult<Lease> {
        detached(py, || {
            let (bytes, rows) = (self.bytes(), row_numbers(rows));
            let stream = self.home().stream(device, stream, lasting)?;
            let open = match access(mode)? {
                Access::Read => Open::Read(bytes.lease_rows(row_bytes, &rows, &stream)?),
                Access::Write => Open::Write(bytes.lease_rows_mut(row_bytes, &rows, &stream)?),
                _ => return Err(Error::invalid("rows are leased to read or write")),
            };
            Ok(Lease::holding(open, self.home().clone(), &stream))
        })
    }

    #[expect(clippy::too_many_arguments, reason = "those of `lease`, and the rows")]
    fn gather(
        &self,
        py: Python<'_>,
        rows: &[u8],
        row_bytes: usize,
        out: &Self,
        device: usize,
        stream: u64,
        lasting: bool,
    ) -> PyResult<()> {
        detached(py, || {
            let stream = self.home().stream(device, stream, lasting)?;
            let mut out = out.bytes().slice_mut(..)?;
            self.bytes().gather(row_bytes, &row_numbers(rows), &mut out, &stream)
        })
    }

    fn read_rows<'py>(
        &self,
        py: Python<'py>,
        rows: &[u8],
        row_bytes: usize,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let rows = row_numbers(rows);
        let bytes = rows.len().saturating_mul(row_bytes).min(isize::MAX as usize);
        PyByteArray::new_with(py, bytes, |out| {
            detached(py, || self.bytes().read_rows(row_bytes, &rows, out))
        })
    }

    fn prefetch(&self, py: Python<'_>, device: Option<usize>) -> PyResult<()> {
        detached(py, || self.bytes().prefetch(.., location(device)))
    }

    fn evict(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.bytes().evict(..))
    }

    fn discard(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.bytes().slice_mut(..)?.discard(..))
    }

    fn advise(&self, py: Python<'_>, name: &str, device: Option<usize>, set: bool) -> PyResult<()> {
        detached(py, || match advice(name, device)? {
            advice if set => self.bytes().advise(.., advice),
            advice => self.bytes().unadvise(.., advice),
        })
    }

    fn residency(&self, py: Python<'_>, device: usize) -> PyResult<Vec<&'static str>> {
        let name = |page| match page {
            Residence::Untouched => "untouched",
            Residence::InPlace => "in_place",
            Residence::Resident => "resident",
            _ => "elsewhere",
        };
        let pages = detached(py, || self.bytes().residency(Device(device)))?;
        Ok(pages.into_iter().map(name).collect())
    }

    fn stats(&self) -> Counters {
        counters(self.bytes().stats())
    }
}
