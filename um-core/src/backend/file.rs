//! The read-only file range behind a file-backed buffer, and the check that it has not changed.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Error, ErrorKind, Result};

/// The part of a file that backs a region.
#[derive(Debug)]
pub struct FileRange {
    file: File,
    path: PathBuf,
    offset: u64,
    opened_as: Stamp,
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
}

impl FileRange {
    /// Opens `bytes` of a regular file, starting at `offset`.
    pub fn open(path: &Path, offset: u64, bytes: u64) -> Result<Self> {
        let shown = path.display();
        let unreadable = |cause| {
            Error::with_source(ErrorKind::InvalidInput, format!("cannot open {shown}"), cause)
        };
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::invalid(format!("{shown} is not a regular file")));
        }
        let file = File::open(path).map_err(unreadable)?;
        let opened_as = Stamp::of(&file).map_err(unreadable)?;
        if offset.checked_add(bytes).is_none_or(|end| end > opened_as.bytes) {
            return Err(Error::invalid(format!(
                "{shown} has {} bytes, too few for {bytes} at offset {offset}",
                opened_as.bytes
            )));
        }
        Ok(Self { file, path: path.to_owned(), offset, opened_as })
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
        let read = self.file.read_exact_at(out, self.offset + offset);
        self.check()?;
        read.map_err(|cause| self.unreadable(cause))
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        Error::with_source(ErrorKind::Io, format!("cannot read {}", self.path.display()), cause)
    }
}
