//! The spill file: whole pages, each with a checksum that stays in memory.
//!
//! The file has no name, so the system removes it when the process ends in any way.

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{HostPage, uncached};
use crate::backend::Span;
use crate::{Error, ErrorKind, Result};

/// Bytes that are read only to be checked pass through a buffer of this size.
const SCRATCH_BYTES: u64 = 64 << 10;

/// A manager's spill file.
pub struct SpillFile {
    file: File,
    folder: PathBuf,
    places: Mutex<Places>,
}

#[derive(Default)]
struct Places {
    /// By the page's address: its offset in the file, and its checksum.
    pages: FxHashMap<u64, (u64, u32)>,
    vacant: BTreeSet<u64>,
    end: u64,
}

impl SpillFile {
    /// Makes one in `folder`, which must exist.
    pub fn create(folder: &Path) -> Result<Self> {
        let private =
            |file: File| file.set_permissions(Permissions::from_mode(0o600)).map(|()| file);
        let file = tempfile::tempfile_in(folder).and_then(private).map_err(|cause| {
            let message = format!("cannot create a spill file in {}", folder.display());
            Error::with_source(ErrorKind::InvalidInput, message, cause)
        })?;
        uncached::read_no_further(&file);
        Ok(Self { file, folder: folder.to_owned(), places: Mutex::default() })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    fn failed(&self, verb: &str, cause: io::Error) -> Error {
        let message = format!("cannot {verb} the spill file in {}", self.folder.display());
        Error::with_source(ErrorKind::Io, message, cause)
    }

    /// # Safety
    ///
    /// Nothing may write the host page meanwhile.
    pub(super) unsafe fn write(&self, memory: HostPage) -> Result<()> {
        let page = memory.page;
        // SAFETY: the caller vouches for the page.
        let bytes = unsafe { memory.bytes(page) };
        let checksum = crc32fast::hash(bytes);
        let mut places = self.places.lock();
        // A page keeps its place, so that writing it again needs no more room.
        let own = places.pages.get(&page.start).map(|(offset, _)| *offset);
        let offset = own.or_else(|| places.vacant.pop_first()).unwrap_or_else(|| {
            places.end += page.len();
            places.end - page.len()
        });
        places.pages.insert(page.start, (offset, checksum));
        drop(places);
        let write = || self.file.write_all_at(bytes, offset);
        let written = uncached::write_out(&self.file, offset..offset + page.len(), write);
        written.inspect_err(|_| self.free(page)).map_err(|cause| self.failed("write", cause))
    }

    /// Fills `parts` of the host page, which are in order. It reads and checks all of the page.
    ///
    /// # Safety
    ///
    /// Nothing may use those parts meanwhile.
    pub(super) unsafe fn read(&self, memory: HostPage, parts: &[Span]) -> Result<()> {
        let page = memory.page;
        let place = self.places.lock().pages.get(&page.start).copied();
        let (offset, checksum) = place.ok_or_else(|| Error::invalid("the page was not spilled"))?;
        let (mut hasher, mut scratch, mut done) =
            (crc32fast::Hasher::new(), Vec::new(), page.start);
        let mut read = |out: &mut [u8], at: u64| {
            let read = self.file.read_exact_at(out, offset + at - page.start);
            read.map(|()| hasher.update(out)).map_err(|cause| self.failed("read", cause))
        };
        for &part in parts.iter().chain([&Span { start: page.end, end: page.end }]) {
            for skipped in (Span { start: done, end: part.start }).split(SCRATCH_BYTES) {
                scratch.resize(skipped.len() as usize, 0);
                read(&mut scratch, skipped.start)?;
            }
            // SAFETY: the caller vouches for the part.
            read(unsafe { memory.bytes_mut(part) }, part.start)?;
            done = part.end;
        }
        uncached::evict(&self.file, offset..offset + page.len());
        if hasher.finalize() != checksum {
            let folder = self.folder.display();
            let message = format!(
                "the spill file in {folder} is damaged: the page at byte {offset} is not what was written"
            );
            return Err(Error::new(ErrorKind::Io, message));
        }
        Ok(())
    }

    /// Gives a page's room back to the disk.
    pub(super) fn free(&self, page: Span) {
        let mut places = self.places.lock();
        let Some((offset, _)) = places.pages.remove(&page.start) else { return };
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the call takes no pointer. Where it fails, the room still serves later pages.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset as _, page.len() as _) };
        places.vacant.insert(offset);
    }
}
