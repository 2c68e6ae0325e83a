//! Runs of managed bytes, and host views of them.

use std::borrow::Cow;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};
use um::{Access, Advice, Device, Error, Location, Residence, SharedBuffer};

use crate::lease::{Lease, Open};
use crate::manager::{Counters, Home, counters};
use crate::waiting::{CompletesFile, interruptible};
use crate::{Patient, detached, exception};

/// From these sizes on, a call may take a second: bytes that a disk may have to give, bytes that
/// cross the link, and scattered rows.
const LONG_READ: usize = 128 << 20;
const LONG_MOVE: usize = 1 << 30;
const MANY_ROWS: usize = 1 << 17;

#[pyclass(frozen, module = "um._core")]
pub(crate) struct Buffer(Patient<Contents>);

struct Contents {
    /// For a writable file, shared by its parts.
    file: Option<Arc<CompletesFile>>,
    bytes: SharedBuffer<u8>,
    home: Arc<Home>,
}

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

/// The same, for work that may outlive the bytes.
fn owned_row_numbers(bytes: &[u8]) -> PyResult<Vec<usize>> {
    let (numbers, _) = bytes.as_chunks();
    let mut rows = um::vec_for(numbers.len(), "a list of rows").map_err(exception)?;
    rows.extend(numbers.iter().copied().map(usize::from_ne_bytes));
    Ok(rows)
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
    pub fn new(bytes: SharedBuffer<u8>, home: Arc<Home>, file: Option<Arc<CompletesFile>>) -> Self {
        Self(Patient::new(Contents { file, bytes, home }))
    }

    pub fn bytes(&self) -> &SharedBuffer<u8> {
        &self.0.bytes
    }

    pub fn home(&self) -> &Arc<Home> {
        &self.0.home
    }

    /// Runs a call that moves up to all of the bytes.
    fn moving(
        &self,
        py: Python<'_>,
        call: impl Send + FnOnce(&SharedBuffer<u8>) -> um::Result<()> + 'static,
    ) -> PyResult<()> {
        let bytes = self.bytes().clone();
        interruptible(py, bytes.len() >= LONG_MOVE, move || call(&bytes))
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
        let part = self.bytes().part(start..end).map_err(exception)?;
        Ok(Self::new(part, self.home().clone(), self.0.file.clone()))
    }

    fn view(&self, py: Python<'_>, mode: &str) -> PyResult<View> {
        let (bytes, access) = (self.bytes().clone(), access(mode).map_err(exception)?);
        let long = bytes.len() >= LONG_READ && access != Access::Overwrite;
        let writable = |mut view: um::ViewMut<'static, u8>| {
            (view.as_mut_ptr() as usize, Box::new(view) as Box<dyn Send + Sync>)
        };
        let (address, guard) = interruptible(py, long, move || match access {
            Access::Write => bytes.write(..).map(writable),
            Access::Overwrite => bytes.overwrite(..).map(writable),
            _ => bytes.read(..).map(|view| (view.as_ptr() as usize, Box::new(view) as _)),
        })?;
        Ok(View { address, _guard: Patient::new(guard) })
    }

    fn check_writable(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.bytes().check_writable())
    }

    /// Whether the host limit could refuse a later part of the bytes, after taking an earlier one.
    fn may_fill_host(&self, py: Python<'_>) -> bool {
        let manager = &self.home().manager;
        let stats = py.detach(|| manager.stats());
        let needed = self.bytes().len() as u64 + 3 * manager.page_size();
        let has_disk = self.0.file.is_some() || manager.spill_dir().is_some();
        !has_disk && stats.host_bytes + stats.pinned_bytes + needed > manager.host_limit()
    }

    /// Replaces the bytes with those at an address. No interrupt comes between erasing and copying.
    fn assign(&self, py: Python<'_>, address: usize) -> PyResult<()> {
        // SAFETY: the package passes the start of a contiguous array of this size, and holds it.
        let items = unsafe { std::slice::from_raw_parts(address as *const u8, self.bytes().len()) };
        detached(py, || self.bytes().slice_mut(..)?.copy_from_slice(items))
    }

    /// Copies the bytes to an address. Unlike a view, that needs room for only one page.
    fn copy_to(&self, py: Python<'_>, address: usize) -> PyResult<()> {
        // SAFETY: the package passes the start of a new contiguous array of this size, and holds it.
        let out = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, self.bytes().len()) };
        detached(py, || self.bytes().copy_to_slice(out))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.moving(py, |bytes| bytes.flush())
    }

    fn lease(
        &self,
        py: Python<'_>,
        mode: &str,
        device: usize,
        stream: u64,
        lasting: bool,
    ) -> PyResult<Lease> {
        let (bytes, home, access) =
            (self.bytes().clone(), self.home().clone(), access(mode).map_err(exception)?);
        // Any other stream may be another on another thread, or be gone after an interrupt.
        let long = bytes.len() >= LONG_MOVE && access != Access::Overwrite && lasting;
        interruptible(py, long, move || {
            let stream = home.stream(device, stream, lasting)?;
            Lease::open(&bytes, access, home, &stream)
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
        let (rows, home) = (owned_row_numbers(rows)?, self.home().clone());
        let (table, out) = (self.bytes().clone(), out.bytes().clone());
        let long = lasting && (rows.len() >= MANY_ROWS || out.len() >= LONG_MOVE);
        interruptible(py, long, move || {
            let stream = home.stream(device, stream, lasting)?;
            table.gather(row_bytes, &rows, &mut *out.slice_mut(..)?, &stream)
        })
    }

    fn read_rows<'py>(
        &self,
        py: Python<'py>,
        rows: &[u8],
        row_bytes: usize,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let rows = owned_row_numbers(rows)?;
        let bytes = rows.len().saturating_mul(row_bytes).min(isize::MAX as usize);
        let out = PyByteArray::new_with(py, bytes, |_| Ok(()))?;
        let (table, long) = (self.bytes().clone(), rows.len() >= MANY_ROWS || bytes >= LONG_READ);
        let (start, owner) = (out.data() as usize, out.clone().unbind());
        interruptible(py, long, move || {
            let _owner = owner;
            // SAFETY: the array lives while we own it, and nothing else sees it before we return.
            table.read_rows(row_bytes, &rows, unsafe {
                std::slice::from_raw_parts_mut(start as *mut u8, bytes)
            })
        })?;
        Ok(out)
    }

    fn prefetch(&self, py: Python<'_>, device: Option<usize>) -> PyResult<()> {
        self.moving(py, move |bytes| bytes.prefetch(.., location(device)))
    }

    fn evict(&self, py: Python<'_>) -> PyResult<()> {
        self.moving(py, |bytes| bytes.evict(..))
    }

    fn discard(&self, py: Python<'_>) -> PyResult<()> {
        self.moving(py, |bytes| bytes.slice_mut(..)?.discard(..))
    }

    fn advise(&self, py: Python<'_>, name: &str, device: Option<usize>, set: bool) -> PyResult<()> {
        let advice = advice(name, device).map_err(exception)?;
        self.moving(
            py,
            move |bytes| if set { bytes.advise(.., advice) } else { bytes.unadvise(.., advice) },
        )
    }

    /// For each page, a place in `um._array._RESIDENCES`. Python makes the list, since it can fail to.
    fn residency<'py>(&self, py: Python<'py>, device: usize) -> PyResult<Bound<'py, PyBytes>> {
        let place = |page| match page {
            Residence::Untouched => 0,
            Residence::InPlace => 1,
            Residence::Resident => 2,
            _ => 3,
        };
        let bytes = self.bytes().clone();
        let pages =
            interruptible(py, bytes.len() >= LONG_MOVE, move || bytes.residency(Device(device)))?;
        PyBytes::new_with(py, pages.len(), |places| {
            places.iter_mut().zip(pages).for_each(|(out, page)| *out = place(page));
            Ok(())
        })
    }

    fn stats(&self) -> Counters {
        counters(self.bytes().stats())
    }
}
