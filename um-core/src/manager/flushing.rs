//! Flushing writable files, and finishing the flush of a buffer that was dropped at a bad time.
//!
//! A page reaches its file through a host page, and other buffers' views and leases can hold them
//! all. The dropped buffer's region is then kept, and tried again when a view ends or a buffer is
//! freed. Ending a lease must not wait, so a thread also tries now and then.

use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::allocator::Region;
use super::shared::Shared;
use crate::backend::Span;
use crate::engine::Input;
use crate::{Error, ErrorKind, Result};

const RETRY_PERIOD: Duration = Duration::from_millis(50);

/// The regions of dropped buffers whose files still lack some writes.
#[derive(Default)]
pub(super) struct Unflushed {
    any: AtomicBool,
    /// Held during a try, and taken before the manager's lock.
    regions: Mutex<Vec<Arc<Region>>>,
}

/// A drop has nobody else to tell.
fn tell(what: &str, error: &Error) {
    let _ = writeln!(std::io::stderr(), "um: {what}: {error}");
}

fn keep_trying(shared: &Weak<Shared>) {
    let try_again = |shared: Arc<Shared>| {
        shared.flush_dropped();
        shared.unflushed.any.load(SeqCst)
    };
    loop {
        thread::sleep(RETRY_PERIOD);
        if !shared.upgrade().is_some_and(try_again) {
            return;
        }
    }
}

impl Shared {
    /// Writes a range to its writable file, if it has one, and makes that durable.
    pub fn flush(&self, region: &Arc<Region>, span: Span) -> Result<()> {
        let Some(file) = self.memory.disk.file(region.span.region()) else { return Ok(()) };
        let mut state = self.lock()?;
        self.apply_patiently(&mut state, &Input::Flush(span), |state| {
            // Such a back end's writes to disk wait for no kernel.
            if self.abilities.faults { self.settle(state, span, false) } else { Ok(()) }
        })?;
        drop(state);
        file.sync()
    }

    /// Flushes and frees a dropped writable buffer, now or as soon as that can be done.
    pub fn flush_and_free(self: &Arc<Self>, region: &Arc<Region>) {
        if self.backend.check_process().is_err() {
            return;
        }
        let Err(error) = self.try_to_end(region, false) else { return };
        let mut regions = self.unflushed.regions.lock();
        regions.push(region.clone());
        if !self.unflushed.any.swap(true, SeqCst) {
            let shared = Arc::downgrade(self);
            let flusher = thread::Builder::new().name("um-flusher".into());
            // Without it, the tries at other calls remain.
            let _ = flusher.spawn(move || keep_trying(&shared));
        }
        drop(regions);
        // What was in the way may have ended before it could see this region.
        self.flush_dropped();
        if self.unflushed.regions.lock().iter().any(|left| Arc::ptr_eq(left, region)) {
            let path = self.path_of(region);
            tell(&format!("{path} will get its dropped buffer's last writes later"), &error);
        }
    }

    /// Tries those flushes again. The caller must not hold the manager's lock.
    pub fn flush_dropped(&self) {
        if self.unflushed.any.load(SeqCst)
            && self.backend.check_process().is_ok()
            && !self.is_reentered()
        {
            self.end_unflushed(false);
        }
    }

    /// Refuses a file that still lacks a dropped buffer's writes.
    pub fn check_flushed(&self, path: &Path) -> Result<()> {
        self.flush_dropped();
        if !self.unflushed.any.load(SeqCst) {
            return Ok(());
        }
        drop(self.lock()?);
        let regions = self.unflushed.regions.lock();
        let mut files = regions.iter().filter_map(|left| self.memory.disk.file(left.span.region()));
        if files.any(|file| file.is_at(path)) {
            let message = format!(
                "{} still lacks a dropped buffer's last writes; end the views and leases that hold \
                 all of the host limit",
                path.display()
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }

    #[cold]
    pub(super) fn end_unflushed(&self, last_try: bool) {
        let mut regions = self.unflushed.regions.lock();
        // One that ends can make room for those before it.
        loop {
            let before = regions.len();
            regions.retain(|region| self.try_to_end(region, last_try).is_err());
            if regions.len() == before {
                break;
            }
        }
        self.unflushed.any.store(!regions.is_empty(), SeqCst);
    }

    /// Flushes a region and frees it. After an error it is kept, and another try may succeed.
    fn try_to_end(&self, region: &Arc<Region>, last_try: bool) -> Result<()> {
        if let Err(error) = self.flush(region, region.span) {
            // Dropping is also how a program gives up on a file that cannot be written.
            let file = self.memory.disk.file(region.span.region());
            let hopeless = match error.kind() {
                ErrorKind::Io => file.is_none_or(|file| file.is_failing()),
                ErrorKind::OutOfHostMemory => self.host_limit < self.page_bytes(),
                kind => kind == ErrorKind::DeviceLost,
            };
            if !hopeless && !last_try {
                return Err(error);
            }
            tell(
                &format!("{} has lost its dropped buffer's last writes", self.path_of(region)),
                &error,
            );
        }
        if let Err(error) = self.free(region, region.span) {
            tracing::warn!(%error, "a buffer could not be freed, and is kept");
        }
        Ok(())
    }

    fn path_of(&self, region: &Region) -> String {
        let file = self.memory.disk.file(region.span.region());
        file.map_or_else(|| "a file".into(), |file| file.path().display().to_string())
    }
}
