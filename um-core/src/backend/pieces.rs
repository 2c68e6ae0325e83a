//! Several ranges of files, read as one: the shards of a dataset.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::FileRange;
use crate::{Error, ErrorKind, Result};

/// A process may have only about a thousand files open, so later ones are opened for each read.
const KEPT_OPEN: usize = 32;

/// A range of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The file.
    pub path: PathBuf,
    /// Its first byte.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}

/// Pieces, one after the other. They cannot be mapped, since they start anywhere in their pages.
#[derive(Debug)]
pub(super) struct Pieces {
    /// Each piece's start among them all, its offset in its file, and that file.
    parts: Vec<(u64, u64, Arc<Source>)>,
    bytes: u64,
}

#[derive(Debug)]
enum Source {
    Open(FileRange),
    Closed(PathBuf, Identity),
}

/// A file's device, inode, size and time of modification.
type Identity = (u64, u64, u64, i64, i64);

fn identity(range: &FileRange) -> io::Result<(Identity, bool)> {
    let file = range.file().metadata()?;
    Ok(((file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec()), file.nlink() > 0))
}

impl Source {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (path, expected) = match self {
            Self::Open(file) => return file.read(offset, out),
            Self::Closed(path, identity) => (path, identity),
        };
        let lost = format!("{} changed while it backed a buffer", path.display());
        match FileRange::reopen(path) {
            Ok(file) if identity(&file).is_ok_and(|(now, _)| now == *expected) => {
                file.read(offset, out)
            }
            Ok(_) => Err(Error::new(ErrorKind::Io, lost)),
            Err(cause) => Err(Error::with_source(ErrorKind::Io, "cannot read a shard", cause)),
        }
    }
}

impl Pieces {
    /// Checks that each piece lies in its file.
    pub fn open(pieces: &[Piece]) -> Result<Self> {
        let (mut parts, mut start) = (Vec::new(), 0u64);
        let mut sources = FxHashMap::<Identity, Arc<Source>>::default();
        for Piece { path, offset, bytes } in pieces.iter().filter(|piece| piece.bytes > 0) {
            let unreadable =
                |cause| Error::with_source(ErrorKind::Io, path.display().to_string(), cause);
            let file = FileRange::open(path, 0, offset.saturating_add(*bytes))?;
            let (identity, has_name) = identity(&file).map_err(unreadable)?;
            let source = match sources.len() < KEPT_OPEN || !has_name {
                true => Source::Open(file),
                false => Source::Closed(std::path::absolute(path).map_err(unreadable)?, identity),
            };
            parts.push((start, *offset, sources.entry(identity).or_insert(source.into()).clone()));
            start = start.saturating_add(*bytes);
        }
        Ok(Self { parts, bytes: start })
    }

    /// Their length in all.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Fills `out` from `offset` bytes into them, and checks the files that it read.
    pub fn read(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        let last = self.parts.partition_point(|(start, ..)| *start < offset + out.len() as u64);
        for (start, file_offset, source) in self.parts[..last].iter().rev() {
            let (before, part) = out.split_at_mut(start.saturating_sub(offset) as usize);
            source.read(file_offset + offset.saturating_sub(*start), part)?;
            out = before;
            if out.is_empty() {
                break;
            }
        }
        Ok(())
    }
}
