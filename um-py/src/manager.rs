//! The manager, and the streams that its leases name by handle.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use um::{Builder, Device, ManagedBuffer, Stats, Stream};

use crate::ahead::Ahead;
use crate::buffer::Buffer;
use crate::dataset::{Dataset, Piece};
use crate::waiting::{CompletesFile, interruptible};
use crate::{Patient, detached, exception};

/// A manager, and its wrappers of the streams that are never destroyed.
pub(crate) struct Home {
    lasting: Mutex<HashMap<(usize, u64), Stream>>,
    pub ahead: Mutex<Ahead>,
    pub manager: um::Manager,
}

impl Home {
    /// Wraps a stream. Only a `lasting` one is remembered: the driver may give the handle of a
    /// destroyed stream to a new one.
    pub fn stream(&self, device: usize, handle: u64, lasting: bool) -> um::Result<Stream> {
        // It never waits: in a forked child, the holder of the lock may not exist.
        if let Some(known) =
            self.lasting.try_lock().and_then(|all| all.get(&(device, handle)).cloned())
        {
            return Ok(known);
        }
        // SAFETY: the package passes only handles of streams that last, or that its lease keeps
        // alive, and documents the same duty for a handle given as a number.
        let stream = unsafe { self.manager.stream_from_raw(Device(device), handle) }?;
        if lasting {
            self.lasting.lock().insert((device, handle), stream.clone());
        }
        Ok(stream)
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    backend: Option<String>,
    devices: Vec<usize>,
    budget: Option<u64>,
    page_size: Option<u64>,
    policy: String,
    prefetch: String,
    depth: Option<usize>,
    seed: u64,
    host_limit: Option<u64>,
    pinned_limit: Option<u64>,
    pack: Option<String>,
    spill_dir: Option<PathBuf>,
    synchronous: Option<bool>,
    record: Option<PathBuf>,
}

impl Settings {
    fn builder(self) -> um::Result<Builder> {
        let mut builder = Builder::new().devices(self.devices).seed(self.seed);
        builder = builder.policy(&self.policy).prefetch(&self.prefetch);
        if let Some(name) = self.backend {
            builder = builder.backend(name.parse()?);
        }
        if let Some(name) = self.pack {
            builder = builder.pack(name.parse()?);
        }
        builder = self.budget.into_iter().fold(builder, Builder::budget);
        builder = self.page_size.into_iter().fold(builder, Builder::page_size);
        builder = self.depth.into_iter().fold(builder, Builder::depth);
        builder = self.host_limit.into_iter().fold(builder, Builder::host_limit);
        builder = self.pinned_limit.into_iter().fold(builder, Builder::pinned_limit);
        builder = self.spill_dir.into_iter().fold(builder, Builder::spill_dir);
        builder = self.synchronous.into_iter().fold(builder, Builder::synchronous);
        Ok(self.record.into_iter().fold(builder, Builder::record))
    }
}

#[pyclass(frozen, module = "um._core")]
pub(crate) struct Manager {
    _recording: Option<Patient<CompletesFile>>,
    home: Patient<Arc<Home>>,
    /// Why the simulator stands in for the GPU, if it was not asked for.
    #[pyo3(get)]
    fallback: Option<String>,
}

impl Manager {
    fn buffer(
        &self,
        py: Python<'_>,
        is_writable_file: bool,
        make: impl Send + FnOnce(&um::Manager) -> um::Result<ManagedBuffer<u8>>,
    ) -> PyResult<Buffer> {
        let made = detached(py, || make(&self.home.manager))?;
        Ok(Buffer::new(
            made.into_shared(),
            Arc::clone(&self.home),
            is_writable_file.then(|| Arc::new(CompletesFile)),
        ))
    }
}

#[pymethods]
impl Manager {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let records = settings.record.is_some() || std::env::var_os("UM_RECORD").is_some();
        let (manager, why) = detached(py, || settings.builder()?.build_explained())?;
        let (lasting, ahead) = Default::default();
        let home = Patient::new(Arc::new(Home { manager, lasting, ahead }));
        let _recording = records.then(|| Patient::new(CompletesFile));
        Ok(Self { _recording, home, fallback: why.map(|why| why.to_string()) })
    }

    /// The back end, policy, prefetcher and page size.
    fn settings(&self) -> (&str, &str, &str, u64) {
        let manager = &self.home.manager;
        (manager.backend(), manager.policy(), manager.prefetcher(), manager.page_size())
    }

    fn alloc(&self, py: Python<'_>, bytes: usize) -> PyResult<Buffer> {
        self.buffer(py, false, |manager| manager.alloc(bytes))
    }

    fn map_file(
        &self,
        py: Python<'_>,
        path: PathBuf,
        offset: u64,
        bytes: usize,
    ) -> PyResult<Buffer> {
        self.buffer(py, false, |manager| manager.map_file(path, offset, bytes))
    }

    fn create_file(
        &self,
        py: Python<'_>,
        path: PathBuf,
        header: &[u8],
        bytes: usize,
    ) -> PyResult<Buffer> {
        self.buffer(py, true, |manager| manager.create_file(path, header, bytes))
    }

    fn map_file_mut(
        &self,
        py: Python<'_>,
        path: PathBuf,
        offset: u64,
        bytes: usize,
    ) -> PyResult<Buffer> {
        self.buffer(py, true, |manager| manager.map_file_mut(path, offset, bytes))
    }

    fn map_dataset_mut(&self, py: Python<'_>, dataset: &Dataset) -> PyResult<Buffer> {
        self.buffer(py, true, |manager| dataset.0.map_mut(manager))
    }

    fn map_pieces(&self, py: Python<'_>, pieces: Vec<Piece>) -> PyResult<Buffer> {
        self.buffer(py, false, |manager| um::Dataset::map_pieces(manager, pieces))
    }

    fn budget(&self, device: usize) -> PyResult<u64> {
        self.home.manager.budget(Device(device)).map_err(exception)
    }

    fn set_budget(&self, py: Python<'_>, device: usize, bytes: u64) -> PyResult<()> {
        let manager = self.home.manager.clone();
        interruptible(py, true, move || manager.set_budget(Device(device), bytes))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let manager = self.home.manager.clone();
        interruptible(py, true, move || manager.synchronize())
    }

    fn finish_recording(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.home.manager.finish_recording())
    }

    fn stats(&self) -> Counters {
        counters(self.home.manager.stats())
    }

    /// The seconds that calls, and that streams, have waited for pages.
    fn waits(&self) -> (f64, f64) {
        let waits = self.home.manager.waits();
        (waits.host.as_secs_f64(), waits.device.as_secs_f64())
    }

    /// Makes the framework hooks in this module allocate from it.
    fn serve_hooks(&self, py: Python<'_>) {
        py.detach(|| um_ffi::hooks::set_manager(self.home.manager.clone()));
    }
}

pub(crate) type Counters = HashMap<&'static str, u64>;

pub(crate) fn counters(stats: Stats) -> Counters {
    macro_rules! named {
        ($($field:ident)*) => { HashMap::from([$((stringify!($field), stats.$field)),*]) };
    }
    named!(
        requests faults host_faults evictions prefetches prefetches_used prefetches_wasted
        in_place_maps bytes_to_device bytes_to_host bytes_between_devices resident_bytes
        peak_resident_bytes host_bytes pinned_bytes policy_errors ignored_hints packs unpacks
        bytes_saved_on_link bytes_saved_on_device bytes_saved_on_host
        bytes_to_disk bytes_from_disk
    )
}
