//! Carrying out the engine's reads and writes of host pages, on threads of their own.
//!
//! They never hold up the step queue, and a failure is only an outcome. A page has at most one
//! under way, and whatever else would write to its host page waits for that first.

mod file;
mod spill;
mod uncached;
mod workers;

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

pub(crate) use self::file::WritableFile;
pub use self::spill::SpillFile;
use self::workers::Workers;
use crate::backend::{Fence, RegionId, Span, Transfer};
use crate::{Error, Result};

/// The outcome of one read or write, once it is known.
#[derive(Default)]
struct Promise {
    outcome: Mutex<Option<Result<()>>>,
    known: Condvar,
}

impl Promise {
    fn wait(&self) -> Result<()> {
        let mut outcome = self.outcome.lock();
        self.known.wait_while(&mut outcome, |outcome| outcome.is_none());
        outcome.clone().unwrap_or(Ok(()))
    }
}

/// The memory of one host page.
#[derive(Clone, Copy)]
struct HostPage {
    page: Span,
    address: u64,
}

impl HostPage {
    /// # Safety
    ///
    /// `part` must lie in the page, and nothing else may write it while the result lives.
    unsafe fn bytes<'a>(self, part: Span) -> &'a [u8] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts(self.start_of(part), part.len() as usize) }
    }

    /// # Safety
    ///
    /// `part` must lie in the page, and nothing else may use it while the result lives.
    unsafe fn bytes_mut<'a>(self, part: Span) -> &'a mut [u8] {
        // SAFETY: the caller vouches for it.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(part), part.len() as usize) }
    }

    fn start_of(self, part: Span) -> *mut u8 {
        (self.address + part.start - self.page.start) as *mut u8
    }
}

pub(crate) struct Disk {
    page_bytes: u64,
    spill: Option<Arc<SpillFile>>,
    files: Mutex<FxHashMap<RegionId, Arc<WritableFile>>>,
    /// The last read or write of each page, until its outcome has been taken.
    transfers: Mutex<FxHashMap<u64, Arc<Promise>>>,
    /// Apart, so that a read is not held up by writes that wait for kernels.
    readers: Workers,
    writers: Workers,
}

impl Disk {
    pub fn new(page_bytes: u64, spill: Option<SpillFile>) -> Self {
        Self {
            page_bytes,
            spill: spill.map(Arc::new),
            files: Mutex::default(),
            transfers: Mutex::default(),
            readers: Workers::new("um-reader"),
            writers: Workers::new("um-writer"),
        }
    }

    pub fn spill_dir(&self) -> Option<&Path> {
        self.spill.as_deref().map(SpillFile::folder)
    }

    pub fn add_file(&self, region: RegionId, file: Arc<WritableFile>) {
        self.files.lock().insert(region, file);
    }

    pub fn file(&self, region: RegionId) -> Option<Arc<WritableFile>> {
        self.files.lock().get(&region).cloned()
    }

    /// Whether a region's host pages have somewhere to go.
    pub fn serves(&self, region: RegionId) -> bool {
        self.spill.is_some() || self.file(region).is_some()
    }

    pub fn forget(&self, region: RegionId) {
        self.files.lock().remove(&region);
    }

    /// Starts a write or a read, after `after`. `address` is that of the page's host page.
    ///
    /// # Safety
    ///
    /// That memory must stay, and be used as the module says, until [`wait`](Self::wait) returns.
    pub unsafe fn start(
        &self,
        transfer: &Transfer,
        writes: bool,
        address: u64,
        after: Vec<Fence>,
    ) -> Result<()> {
        let Transfer { page, parts } = transfer.clone();
        let (file, spill) = (self.file(page.region()), self.spill.clone());
        let (memory, promise) = (HostPage { page, address }, Arc::<Promise>::default());
        // SAFETY: the caller vouches for the memory, and `after` has its earlier users.
        let transfer = move || unsafe {
            after.iter().try_for_each(|fence| fence.wait())?;
            match (file, spill, writes) {
                (Some(file), _, true) => file.write(memory, &parts),
                (Some(file), _, false) => file.read(memory, &parts),
                (None, Some(spill), true) => spill.write(memory),
                (None, Some(spill), false) => spill.read(memory, &parts),
                (None, None, _) => Err(Error::invalid("the page has no file")),
            }
        };
        let kept = promise.clone();
        (if writes { &self.writers } else { &self.readers }).run(move || {
            *kept.outcome.lock() = Some(transfer());
            kept.known.notify_all();
        })?;
        self.transfers.lock().insert(page.start, promise);
        Ok(())
    }

    /// Frees a page's room in the spill file.
    pub fn free(&self, page: Span) {
        self.spill.iter().for_each(|spill| spill.free(page));
    }

    fn under_way(&self, span: Span) -> Vec<Arc<Promise>> {
        let transfers = self.transfers.lock();
        if transfers.is_empty() {
            return Vec::new();
        }
        let pages = span.split(self.page_bytes).map(|part| part.start & !(self.page_bytes - 1));
        let promises = pages.filter_map(|page| transfers.get(&page));
        promises.filter(|promise| promise.outcome.lock().is_none()).cloned().collect()
    }

    pub fn is_busy(&self, span: Span) -> bool {
        !self.under_way(span).is_empty()
    }

    /// Waits for the reads and writes of these pages, however they end.
    pub fn wait(&self, span: Span) {
        self.under_way(span).iter().for_each(|promise| drop(promise.wait()));
    }

    /// Waits for the page's last read or write. It stays on record until the page's next one, or
    /// until [`release`](Self::release).
    pub fn outcome(&self, page: Span) -> Result<()> {
        let promise = self.transfers.lock().get(&page.start).cloned();
        promise.map_or(Ok(()), |promise| promise.wait())
    }

    /// Waits until the disk has done with a host page that is being given up.
    pub fn release(&self, page: Span) {
        let promise = self.transfers.lock().remove(&page.start);
        promise.iter().for_each(|promise| drop(promise.wait()));
    }

    /// Waits for every read and write, and ends the threads.
    pub fn close(&self) {
        self.readers.close();
        self.writers.close();
    }
}
