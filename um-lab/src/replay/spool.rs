//! Keeps what was read from a trace, so that many runs can each go through it at once.
//!
//! Past a small size it lies in an unnamed temporary file: memory does not grow with the trace.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use um_core::{Error, ErrorKind, Result};

use crate::trace::Word;

const MEMORY_BYTES: usize = 256 << 10;

/// Set to end a replay early. Each long phase writes or reads a spool, and so looks at it.
#[derive(Clone, Default)]
pub(super) struct Stop(pub Arc<AtomicBool>);

impl Stop {
    pub fn check(&self) -> Result<()> {
        match self.0.load(Relaxed) {
            true => Err(Error::new(ErrorKind::Io, "the replay was stopped")),
            false => Ok(()),
        }
    }
}

/// The content is the file followed by the tail.
pub(super) struct Spool {
    file: Option<File>,
    file_bytes: u64,
    tail: Vec<u8>,
    stop: Stop,
}

impl Spool {
    pub fn new(stop: &Stop) -> Self {
        Self { file: None, file_bytes: 0, tail: Vec::new(), stop: stop.clone() }
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.stop.check()?;
        self.tail.extend_from_slice(bytes);
        if self.tail.len() >= MEMORY_BYTES {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile().map_err(failed)?),
            };
            file.write_all(&self.tail).map_err(failed)?;
            self.file_bytes += self.tail.len() as u64;
            self.tail.clear();
        }
        Ok(())
    }

    pub fn reader(&self) -> impl Read + '_ {
        FilePart { spool: self, offset: 0 }.chain(&self.tail[..])
    }

    /// Reads the content back as blocks of request words.
    pub fn each_block(&self, mut visit: impl FnMut(&[Word]) -> Result<()>) -> Result<()> {
        let mut block: Vec<Word> = vec![0; 1 << 13];
        let mut reader = self.reader();
        let mut left = (self.file_bytes + self.tail.len() as u64) / size_of::<Word>() as u64;
        while left > 0 {
            block.truncate(left.try_into().unwrap_or(usize::MAX));
            reader.read_exact(bytemuck::cast_slice_mut(&mut block)).map_err(failed)?;
            visit(&block)?;
            left -= block.len() as u64;
        }
        Ok(())
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct FilePart<'a> {
    spool: &'a Spool,
    offset: u64,
}

impl Read for FilePart<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.spool.stop.check().map_err(io::Error::other)?;
        let count =
            self.spool.file.as_ref().map_or(Ok(0), |file| file.read_at(out, self.offset))?;
        self.offset += count as u64;
        Ok(count)
    }
}

fn failed(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    let message =
        format!("cannot keep the trace in {} (TMPDIR names another folder)", folder.display());
    Error::with_source(ErrorKind::Io, message, cause)
}
