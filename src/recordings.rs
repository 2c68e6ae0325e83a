//! Creating the file of a recording, and never one that another process is writing.
//!
//! A process locks what it records to. One that finds the lock taken, such as a child that has
//! inherited `UM_RECORD`, adds its own number to the name.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use um_core::host::ProcessLock;

use crate::{Error, ErrorKind, Result};

/// The files of one process.
#[derive(Default)]
struct Own {
    process: u32,
    paths: Vec<PathBuf>,
    /// For `UM_RECORD`: its value, the name that this process got, and how many managers used it.
    variable: Option<(OsString, PathBuf, usize)>,
    /// Keeps that first file locked after its recording has ended.
    lock: Option<File>,
}

static OWN: ProcessLock<Own> = ProcessLock::new();

/// The empty file for `path`, or else for `UM_RECORD` if that is set.
pub fn create(path: Option<PathBuf>) -> Result<Option<File>> {
    let mut own = OWN.write();
    if own.process != std::process::id() {
        *own = Own { process: std::process::id(), ..Own::default() };
    }
    if let Some(path) = path {
        return own.create(path).map(|(file, _)| Some(file));
    }
    let Some(value) = std::env::var_os("UM_RECORD").filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let (first, earlier) = match own.variable.take() {
        Some((same, first, earlier)) if same == value => (first, earlier),
        other => (value.clone().into(), other.map_or(0, |(.., earlier)| earlier)),
    };
    own.variable = Some((value.clone(), first.clone(), earlier + 1));
    if earlier > 0 {
        return own.create(numbered(first, earlier + 1)).map(|(file, _)| Some(file));
    }
    let (file, first) = own.create(first)?;
    (own.variable, own.lock) = (Some((value, first, 1)), file.try_clone().ok().filter(is_regular));
    Ok(Some(file))
}

impl Own {
    fn create(&mut self, mut path: PathBuf) -> Result<(File, PathBuf)> {
        loop {
            match self.take(&path) {
                Ok(Some(file)) => return Ok((file, path)),
                Ok(None) => path = numbered(path, format_args!("pid{}", self.process)),
                Err(cause) => {
                    let message = format!("cannot create the recording {}", path.display());
                    return Err(Error::with_source(ErrorKind::InvalidInput, message, cause));
                }
            }
        }
    }

    /// `None` if another process has it.
    fn take(&mut self, path: &Path) -> io::Result<Option<File>> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        if !is_regular(&file) {
            return Ok(Some(file));
        }
        let (is_taken, path) = (!try_lock(&file), path.canonicalize()?);
        if !self.paths.contains(&path) {
            if is_taken {
                return Ok(None);
            }
            self.paths.push(path);
        }
        file.set_len(0).map(|()| Some(file))
    }
}

fn is_regular(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file())
}

/// Locks it until it is closed. False only if it is locked already: some file systems have no locks.
fn try_lock(file: &File) -> bool {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    let whole = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the descriptor is open, and the call only reads `whole`.
    let locked = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &whole) } == 0;
    locked || io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock
}

fn numbered(path: PathBuf, number: impl std::fmt::Display) -> PathBuf {
    let mut name = path.into_os_string();
    name.push(format!(".{number}"));
    name.into()
}
