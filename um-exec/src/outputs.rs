//! The files of `--record` and `--stats`.
//!
//! The command leaves them blank. The first process to use the GPU takes them, and each other one
//! adds its id to their names. A process keeps what it took locked, and fills it before it ends.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nix::fcntl::{Flock, FlockArg};
use serde_json::json;
use um::{Builder, Device, Error, ErrorKind, Manager, Result, Stats};

use crate::{Counts, Settings, Waited};

/// One process's files.
pub struct Outputs {
    record: Option<Output>,
    stats: Option<Output>,
}

struct Output {
    path: PathBuf,
    file: Flock<File>,
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    let message = format!("cannot write {}", path.display());
    move |cause| Error::with_source(ErrorKind::InvalidInput, message.clone(), cause)
}

/// Whether it takes every process's output as it comes: a terminal, a pipe or an open descriptor.
fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|known| path.starts_with(known))
        || path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
}

/// The statistics of a run that never used the GPU.
fn blank_stats() -> String {
    format!("{}\n", json!({ "stats": Counts::from(Stats::default()) }))
}

impl Output {
    /// `None` if another process has it, or has filled it.
    fn take(path: PathBuf, blank: &str) -> Result<Option<Self>> {
        let open = || -> io::Result<_> {
            let file = File::options().append(true).create(true).open(&path)?;
            if is_stream(&path) {
                return Flock::lock(file, FlockArg::LockShared)
                    .map(Some)
                    .map_err(|(_, code)| code.into());
            }
            let Ok(file) = Flock::lock(file, FlockArg::LockExclusiveNonblock) else {
                return Ok(None);
            };
            let bytes = file.metadata()?.len();
            let unused = bytes == blank.len() as u64 && fs::read(&path)? == blank.as_bytes();
            unused.then(|| file.set_len(0).map(|()| file)).transpose()
        };
        Ok(open().map_err(unwritable(&path))?.map(|file| Self { path, file }))
    }
}

impl Settings {
    /// Leaves the files blank, which also shows that they can be written.
    pub(crate) fn clear_outputs(&self) -> Result<()> {
        for (path, blank) in [(&self.record, String::new()), (&self.stats, blank_stats())] {
            if let Some(path) = path.as_ref().map(Path::new).filter(|path| !is_stream(path)) {
                fs::write(path, blank).map_err(unwritable(path))?;
            }
        }
        Ok(())
    }

    /// Takes this process's files.
    pub fn claim_outputs(&self) -> Result<Outputs> {
        let id = std::process::id();
        let mut attempt = 0;
        loop {
            let take = |path: &Option<OsString>, blank: &str| -> Result<_> {
                let Some(mut path) = path.clone() else { return Ok(Some(None)) };
                match attempt {
                    _ if is_stream(path.as_ref()) => {}
                    0 => {}
                    1 => path.push(format!(".{id}")),
                    _ => path.push(format!(".{id}.{attempt}")),
                }
                Ok(Output::take(path.into(), if attempt == 0 { blank } else { "" })?.map(Some))
            };
            if let Some(stats) = take(&self.stats, &blank_stats())?
                && let Some(record) = take(&self.record, "")?
            {
                return Ok(Outputs { record, stats });
            }
            attempt += 1;
        }
    }
}

impl Outputs {
    /// Has the manager record to this process's file, if one is wanted.
    pub fn recorded(&self, builder: Builder) -> Builder {
        match &self.record {
            Some(record) => builder.record(&record.path),
            None => builder,
        }
    }

    /// Ends the recording and writes the statistics.
    pub fn finish(self, manager: &Manager, peak_bytes: u64) -> Result<()> {
        let recorded = manager.finish_recording();
        if let Some(Output { path, mut file }) = self.stats {
            let report = json!({
                "budget_bytes": manager.budget(Device(0))?,
                "page_bytes": manager.page_size(),
                "data_bytes": peak_bytes,
                "stats": Counts::from(manager.stats()),
                "waits": Waited::from(manager.waits()),
            });
            file.write_all(format!("{report}\n").as_bytes()).map_err(unwritable(&path))?;
        }
        recorded
    }
}
