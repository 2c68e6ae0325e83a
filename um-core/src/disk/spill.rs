//! The spill file: whole pages, each with a checksum that stays in memory.
//!
//! The file has no name, so the system removes it when the process ends in any way. Where it can,
//! the disk reads and writes the host page itself, since a copy in the system's cache costs more CPU
//! time than a fast disk leaves.

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{HostPage, uncached};
use crate::backend::Span;
use crate::{Error, ErrorKind, Result};

/// Bytes that cannot go straight between the disk and their host page take a detour of this size.
const DETOUR_BYTES: u64 = 2 << 20;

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
        uncached::bypass(&file);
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
        let write = || match self.file.write_all_at(bytes, offset) {
            Err(error) if uncached::is_out_of_reach(&error) => self.write_by_detour(bytes, offset),
            written => written,
        };
        let written = uncached::write_out(&self.file, offset..offset + page.len(), write);
        written.inspect_err(|_| self.free(page)).map_err(|cause| self.failed("write", cause))
    }

    fn write_by_detour(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut detour = detour(bytes.len() as u64)?;
        let size = detour.len();
        bytes.chunks(size).zip((offset..).step_by(size)).try_for_each(|(piece, offset)| {
            detour.copy_from_slice(piece);
            self.file.write_all_at(&detour, offset).or_else(|error| {
                if !uncached::is_out_of_reach(&error) {
                    return Err(error);
                }
                // Then the file is at fault, as when `ulimit -f` cuts a block in two.
                uncached::stop_bypassing(&self.file);
                self.file.write_all_at(&detour, offset)
            })
        })
    }

    /// Returns the whole page's checksum.
    ///
    /// # Safety
    ///
    /// As for [`read`](Self::read).
    unsafe fn read_by_detour(
        &self,
        memory: HostPage,
        parts: &[Span],
        offset: u64,
    ) -> io::Result<u32> {
        let (page, mut hasher) = (memory.page, crc32fast::Hasher::new());
        let mut detour = detour(page.len())?;
        for piece in page.split(detour.len() as u64) {
            self.file.read_exact_at(&mut detour, offset + piece.start - page.start)?;
            hasher.update(&detour);
            for part in parts.iter().map(|part| part.clip(piece)).filter(|part| !part.is_empty()) {
                let from = &detour[(part.start - piece.start) as usize..][..part.len() as usize];
                // SAFETY: the caller vouches for the part.
                unsafe { memory.bytes_mut(part) }.copy_from_slice(from);
            }
        }
        Ok(hasher.finalize())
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
        let whole = (parts == [page]).then(|| {
            // SAFETY: the caller vouches for the page.
            let bytes = unsafe { memory.bytes_mut(page) };
            self.file.read_exact_at(bytes, offset).map(|()| crc32fast::hash(bytes))
        });
        let read = whole.filter(|read| !read.as_ref().is_err_and(uncached::is_out_of_reach));
        // SAFETY: passed on from the caller.
        let read = read.unwrap_or_else(|| unsafe { self.read_by_detour(memory, parts, offset) });
        uncached::evict(&self.file, offset..offset + page.len());
        if read.map_err(|cause| self.failed("read", cause))? != checksum {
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

/// Ordinary, aligned memory, whose size divides the page's.
fn detour(page_bytes: u64) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(page_bytes.min(DETOUR_BYTES) as usize)?;
    // In one piece it is quicker to get, and for the disk to reach.
    let _ = memory.advise(Advice::HugePage);
    Ok(memory)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The disk cannot reach memory that is not aligned, as it cannot reach a driver's.
    #[test]
    fn whole_pages_and_parts_come_back_from_any_memory() {
        let page = Span { start: 4 * DETOUR_BYTES, end: 8 * DETOUR_BYTES };
        let part = |start, end| Span { start: page.start + start, end: page.start + end };
        let pattern = Vec::from_iter((0..page.len()).map(|at| (at % 251 + 1) as u8));
        // `/tmp` is often in memory, which takes any address.
        let spill = SpillFile::create(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let mut room = MmapMut::map_anon(pattern.len() + 1).unwrap();
        for skew in [0, 1] {
            let bytes = &mut room[skew..][..pattern.len()];
            let at = |bytes: &mut [u8]| HostPage { page, address: bytes.as_mut_ptr() as u64 };
            bytes.copy_from_slice(&pattern);
            // SAFETY: the memory is a page long, and this thread's alone.
            unsafe { spill.write(at(bytes)) }.unwrap();
            for parts in [&[page][..], &[part(3, 9), part(DETOUR_BYTES - 5, 3 * DETOUR_BYTES + 1)]]
            {
                let mut expected = vec![0; pattern.len()];
                for part in parts {
                    let range =
                        (part.start - page.start) as usize..(part.end - page.start) as usize;
                    expected[range.clone()].copy_from_slice(&pattern[range]);
                }
                bytes.fill(0);
                // SAFETY: as above.
                unsafe { spill.read(at(bytes), parts) }.unwrap();
                assert!(bytes == expected, "{parts:?} at a skew of {skew}");
            }
            spill.free(page);
        }
    }
}
