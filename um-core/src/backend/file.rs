//! The read-only file range behind a file-backed buffer, and the check that it has not changed.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::pieces::{Piece, Pieces};
use crate::{Error, ErrorKind, Result};

/// The part of a file that backs a region.
#[derive(Debug)]
pub struct FileRange {
    file: File,
    path: PathBuf,
    offset: u64,
    opened_as: Stamp,
    /// If it is made of several files, all of them. The fields above are then the first one's.
    pieces: Option<Pieces>,
}

#[derive(Debug, PartialEq)]
struct Stamp {
    bytes: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { bytes: metadata.len(), modified: metadata.modified()? })
    }

    /// A stamp that the next write changes, however it is made.
    fn watching(file: &File) -> io::Result<Self> {
        /// File times move on only at the kernel's ticks.
        const TICK: Duration = Duration::from_millis(11);
        if !has_no_writer(file) {
            // A store through a mapping sets the time only if its page is clean. Some file systems
            // cannot do this, and have no dirty pages either.
            let _ = file.sync_data();
        }
        let age = Self::of(file)?.modified.elapsed().unwrap_or(TICK);
        std::thread::sleep(TICK.saturating_sub(age));
        Self::of(file)
    }
}

/// Whether it is known that nobody has the file open for writing. Only then is a read lease given.
fn has_no_writer(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: the descriptor is open, and these commands take a number.
    let control =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) } == 0;
    // A writer that comes while we have the lease sends us a signal, by default a fatal one.
    control(F_SETSIG, libc::SIGURG)
        && control(libc::F_SETLEASE, libc::F_RDLCK)
        && control(libc::F_SETLEASE, libc::F_UNLCK)
}

impl FileRange {
    /// Opens `bytes` of a regular file, starting at `offset`.
    pub fn open(path: &Path, offset: u64, bytes: u64) -> Result<Self> {
        Self::stamped(path, offset, bytes, Stamp::watching)
    }

    /// Opens a file that was opened before, for a caller who checks that it is the same.
    pub(super) fn reopen(path: &Path) -> Result<Self> {
        Self::stamped(path, 0, 0, Stamp::of)
    }

    fn stamped(
        path: &Path,
        offset: u64,
        bytes: u64,
        stamp: fn(&File) -> io::Result<Stamp>,
    ) -> Result<Self> {
        let shown = path.display();
        let unreadable = |cause| {
            Error::with_source(ErrorKind::InvalidInput, format!("cannot open {shown}"), cause)
        };
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::invalid(format!("{shown} is not a regular file")));
        }
        let file = File::open(path).map_err(unreadable)?;
        let opened_as = stamp(&file).map_err(unreadable)?;
        if offset.checked_add(bytes).is_none_or(|end| end > opened_as.bytes) {
            return Err(Error::invalid(format!(
                "{shown} has {} bytes, too few for {bytes} at offset {offset}",
                opened_as.bytes
            )));
        }
        Ok(Self { file, path: path.to_owned(), offset, opened_as, pieces: None })
    }

    /// Opens one or more pieces as one range, and gives its length too.
    pub fn join(pieces: &[Piece]) -> Result<(Self, u64)> {
        let first = pieces.first().ok_or_else(|| Error::invalid("there are no files"))?;
        let range = Self::open(&first.path, first.offset, first.bytes)?;
        if pieces.len() == 1 {
            return Ok((range, first.bytes));
        }
        let pieces = Pieces::open(pieces)?;
        let bytes = pieces.bytes();
        Ok((Self { pieces: Some(pieces), ..range }, bytes))
    }

    /// Whether all of it is in [`file`](Self::file). If not, only [`read`](Self::read) can reach it.
    pub fn can_be_mapped(&self) -> bool {
        self.pieces.is_none()
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Where in the file the region starts. It need not be aligned.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Fails if the file's size or modification time is not what it was when it was opened.
    pub fn check(&self) -> Result<()> {
        if Stamp::of(&self.file).map_err(|cause| self.unreadable(cause))? == self.opened_as {
            return Ok(());
        }
        let message = format!("{} changed while it backed a buffer", self.path.display());
        Err(Error::new(ErrorKind::Io, message))
    }

    /// Fills `out` from `offset` bytes into the region, and checks the file afterwards.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        if let Some(pieces) = &self.pieces {
            return pieces.read(offset, out);
        }
        let read = match self.file.read_exact_at(out, self.offset + offset) {
            Err(cause) if cause.raw_os_error() == Some(libc::EFAULT) => self.relay(offset, out),
            read => read,
        };
        self.check()?;
        read.map_err(|cause| self.unreadable(cause))
    }

    /// Reads into memory that pages in by faults, which a system call does not take.
    fn relay(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        const PIECE: usize = 256 << 10;
        let mut between = vec![0; PIECE.min(out.len())];
        for (piece, at) in out.chunks_mut(PIECE).zip((self.offset + offset..).step_by(PIECE)) {
            self.file.read_exact_at(&mut between[..piece.len()], at)?;
            piece.copy_from_slice(&between[..piece.len()]);
        }
        Ok(())
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        Error::with_source(ErrorKind::Io, format!("cannot read {}", self.path.display()), cause)
    }
}
