//! Reads and writes that leave nothing in the system's cache, which would hold memory past the limit.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

/// Pages start at multiples of this, in memory and in the spill file.
const ALIGNMENT: u64 = 4096;

/// Writes these bytes by `write`, and waits until the disk has them, so that a failure shows while
/// their source still exists.
pub(super) fn write_out(
    file: &File,
    bytes: Range<u64>,
    write: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    // The system reports a late failure once for each open file, to whichever thread asks first.
    let file = &File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    write()?;
    let all = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let len = bytes.end - bytes.start;
    // SAFETY: the call takes no pointer.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), bytes.start as _, len as _, all) } != 0 {
        return Err(io::Error::last_os_error());
    }
    evict(file, bytes);
    Ok(())
}

/// Lets the disk reach memory itself, if the file system can. Every transfer must then be aligned.
pub(super) fn bypass(file: &File) {
    if file.metadata().is_ok_and(|found| found.blksize() <= ALIGNMENT) {
        // SAFETY: the call takes no pointer. Where it fails, the cache is used and emptied.
        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_DIRECT) };
    }
}

pub(super) fn stop_bypassing(file: &File) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, 0) };
}

/// Whether such a transfer was refused for its memory, as it is for a GPU driver's own.
pub(super) fn is_out_of_reach(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EFAULT | libc::EINVAL))
}

pub(super) fn evict(file: &File, bytes: Range<u64>) {
    advise(file, bytes, libc::POSIX_FADV_DONTNEED);
}

/// The engine reads ahead itself.
pub(super) fn read_no_further(file: &File) {
    advise(file, 0..0, libc::POSIX_FADV_RANDOM);
}

fn advise(file: &File, bytes: Range<u64>, advice: i32) {
    let len = bytes.end - bytes.start;
    // SAFETY: the call takes no pointer, and changes no content.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), bytes.start as _, len as _, advice) };
}
