//! The range of a file that is the home of a writable buffer.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::{HostPage, uncached};
use crate::backend::Span;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct WritableFile {
    file: File,
    path: PathBuf,
    offset: u64,
    size: u64,
    stamp: Mutex<Stamp>,
    /// Whether its last write, or the last try to make it durable, failed.
    failing: AtomicBool,
}

/// Tells another program's change from our own.
#[derive(Debug)]
struct Stamp {
    writers: usize,
    /// After our last write.
    modified: SystemTime,
}

fn refused(verb: &str, path: &Path, cause: io::Error) -> Error {
    Error::with_source(ErrorKind::InvalidInput, format!("cannot {verb} {}", path.display()), cause)
}

/// Opens a regular file, and claims it among writable buffers.
fn claim(path: &Path, create: bool) -> Result<File> {
    let (shown, verb) = (path.display(), if create { "create" } else { "open" });
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Error::invalid(format!("{shown} is not a regular file")));
    }
    let file = OpenOptions::new().read(true).write(true).create(create).truncate(false).open(path);
    let file = file.map_err(|cause| refused(verb, path, cause))?;
    // SAFETY: the call takes no pointer.
    let failed = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0;
    // A file system with no locks gives another error.
    if failed && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock {
        let message = format!("{shown} is in use by another writable buffer; drop that one first");
        return Err(Error::new(ErrorKind::Conflict, message));
    }
    Ok(file)
}

impl WritableFile {
    /// Makes a file of `header` and then `bytes` zeros, in place of any other at `path`.
    pub fn create(path: &Path, header: &[u8], bytes: u64) -> Result<Self> {
        let (file, offset) = (claim(path, true)?, header.len() as u64);
        let size = offset.saturating_add(bytes);
        let fill = || {
            check_size_limit(size)?;
            file.set_len(0)?;
            file.set_len(size)?;
            file.write_all_at(header, 0)
        };
        fill().map_err(|cause| refused("create", path, cause))?;
        Self::new(file, path, offset)
    }

    /// Opens `bytes` of a file, starting at `offset`.
    pub fn open(path: &Path, offset: u64, bytes: u64) -> Result<Self> {
        let opened = Self::new(claim(path, false)?, path, offset)?;
        if offset.checked_add(bytes).is_none_or(|end| end > opened.size) {
            let (shown, size) = (path.display(), opened.size);
            let message =
                format!("{shown} has {size} bytes, too few for {bytes} at offset {offset}");
            return Err(Error::invalid(message));
        }
        Ok(opened)
    }

    fn new(file: File, path: &Path, offset: u64) -> Result<Self> {
        let found = file.metadata().and_then(|found| Ok((found.len(), found.modified()?)));
        let (size, modified) = found.map_err(|cause| refused("open", path, cause))?;
        uncached::read_no_further(&file);
        let stamp = Mutex::new(Stamp { writers: 0, modified });
        Ok(Self { file, path: path.to_owned(), offset, size, stamp, failing: false.into() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |found: Metadata| (found.dev(), found.ino());
        let own = self.file.metadata().map(identity).ok();
        path.metadata().is_ok_and(|found| Some(identity(found)) == own)
    }

    pub fn is_failing(&self) -> bool {
        self.failing.load(Relaxed)
    }

    fn watch(&self, outcome: Result<()>) -> Result<()> {
        self.failing.store(outcome.is_err(), Relaxed);
        outcome
    }

    fn failed(&self, verb: &str, cause: io::Error) -> Error {
        Error::with_source(ErrorKind::Io, format!("cannot {verb} {}", self.path.display()), cause)
    }

    /// Fails if the size has changed, or the modification time while we were not writing.
    fn check(&self, stamp: &Stamp) -> Result<()> {
        let found = self.file.metadata().map_err(|cause| self.failed("read", cause))?;
        if found.len() == self.size
            && (stamp.writers > 0 || found.modified().is_ok_and(|time| time == stamp.modified))
        {
            return Ok(());
        }
        let message = format!("{} changed while it backed a buffer", self.path.display());
        Err(Error::new(ErrorKind::Io, message))
    }

    fn in_file(&self, parts: &[Span]) -> std::ops::Range<u64> {
        let (first, last) = (parts.first().copied(), parts.last().copied());
        let (first, last) = (first.unwrap_or_default(), last.unwrap_or_default());
        self.offset + first.offset()..self.offset + last.offset() + last.len()
    }

    /// # Safety
    ///
    /// `parts` must lie in the host page, in order, and nothing may use them meanwhile.
    pub(super) unsafe fn read(&self, memory: HostPage, parts: &[Span]) -> Result<()> {
        let read = parts.iter().try_for_each(|&part| {
            // SAFETY: the caller vouches for the part.
            self.file.read_exact_at(unsafe { memory.bytes_mut(part) }, self.offset + part.offset())
        });
        uncached::evict(&self.file, self.in_file(parts));
        self.check(&self.stamp.lock())?;
        read.map_err(|cause| self.failed("read", cause))
    }

    /// # Safety
    ///
    /// `parts` must lie in the host page, in order, and nothing may write them meanwhile.
    pub(super) unsafe fn write(&self, memory: HostPage, parts: &[Span]) -> Result<()> {
        let mut stamp = self.stamp.lock();
        self.check(&stamp).or_else(|error| self.watch(Err(error)))?;
        stamp.writers += 1;
        drop(stamp);
        let written = uncached::write_out(&self.file, self.in_file(parts), || {
            parts.iter().try_for_each(|&part| {
                // SAFETY: the caller vouches for the part.
                self.file.write_all_at(unsafe { memory.bytes(part) }, self.offset + part.offset())
            })
        });
        let mut stamp = self.stamp.lock();
        stamp.writers -= 1;
        let modified = self.file.metadata().and_then(|found| found.modified());
        let stamped = modified.map(|modified| stamp.modified = modified);
        self.watch(written.and(stamped).map_err(|cause| self.failed("write", cause)))
    }

    /// Makes what has been written durable, and the file's name too.
    pub fn sync(&self) -> Result<()> {
        self.watch(self.file.sync_all().map_err(|cause| self.failed("write", cause)))?;
        let folder = self.path.parent().map(|folder| Path::new(".").join(folder));
        // Some file systems cannot do this for a folder, and one that was moved has no need.
        let _ = folder.map(|folder| File::open(folder)?.sync_all());
        Ok(())
    }
}

impl Drop for WritableFile {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer. Closing alone would leave the lock to forked children.
        unsafe { libc::flock(self.file.as_raw_fd(), libc::LOCK_UN) };
    }
}

/// Growing a file past `ulimit -f` would end the process with `SIGXFSZ`.
fn check_size_limit(bytes: u64) -> io::Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if bytes <= limit.rlim_cur { Ok(()) } else { Err(io::ErrorKind::FileTooLarge.into()) }
}
