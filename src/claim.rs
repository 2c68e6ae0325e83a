//! Claiming an output file, so that nobody empties one that is being written.
//!
//! A claim is a lock that excludes every other, of this process or another. Whoever finds a file
//! claimed goes on to a name with its own process's number.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use um_core::host::Process;

/// An output file that is ours until this is dropped. Writes go to its end.
#[derive(Debug)]
pub struct Claim {
    file: File,
    path: PathBuf,
    /// `None` for a stream, which is neither locked nor emptied.
    locked_by: Option<u32>,
}

impl Claim {
    /// Whether it takes every process's output as it comes: a terminal, a pipe or an open descriptor.
    pub fn is_stream(path: &Path) -> bool {
        let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
        descriptors.iter().any(|known| path.starts_with(known))
            || path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
    }

    /// The name to try after `refusals` others: `path`, then that with `tag` and this process's
    /// number, then that with a count too.
    pub fn name(path: &Path, tag: &str, refusals: usize) -> PathBuf {
        let (mut name, process) = (path.as_os_str().to_owned(), std::process::id());
        match refusals {
            _ if Self::is_stream(path) => {}
            0 => {}
            1 => name.push(format!(".{tag}{process}")),
            _ => name.push(format!(".{tag}{process}.{refusals}")),
        }
        name.into()
    }

    /// Opens or creates the file, and leaves what it holds. `None` if it is claimed.
    pub fn take(path: &Path) -> io::Result<Option<Self>> {
        let file = File::options().append(true).create(true).open(path)?;
        let locked_by = (!Self::is_stream(path)).then(|| Process::current().0);
        // Any other failure is that of a file system with no locks.
        let is_claimed = |cause: io::Error| cause.kind() == io::ErrorKind::WouldBlock;
        if locked_by.is_some() && set_lock(&file, libc::F_WRLCK).is_err_and(is_claimed) {
            return Ok(None);
        }
        Ok(Some(Self { file, path: path.into(), locked_by }))
    }

    /// The name that it was taken by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it locks the file that `path` names, by whatever link.
    pub(crate) fn locks(&self, path: &Path) -> bool {
        let both = self.file.metadata().ok().zip(path.metadata().ok());
        self.locked_by.is_some()
            && both.is_some_and(|(own, other)| (own.dev(), own.ino()) == (other.dev(), other.ino()))
    }

    /// Empties it, unless it is a stream.
    pub fn clear(&self) -> io::Result<()> {
        if self.locked_by.is_some() { self.file.set_len(0) } else { Ok(()) }
    }
}

impl Write for &Claim {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.file).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Closing is not enough, since a forked child shares the lock. Nor may the child end it.
        if self.locked_by.is_some_and(|process| Process(process).is_current()) {
            let _ = set_lock(&self.file, libc::F_UNLCK);
        }
    }
}

fn set_lock(file: &File, kind: libc::c_int) -> io::Result<()> {
    let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
    let whole = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the descriptor is open, and the call only reads `whole`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &whole) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
