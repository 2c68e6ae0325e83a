//! A folder whose disk can fill up and fail.
//!
//! This program's own `pwrite64`, `pread64` and `sync_file_range` come before the C library's. They
//! pass every call on, except on the files in such a folder.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::slice_from_raw_parts;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{c_int, c_uint, c_void, off64_t, ssize_t};
use parking_lot::{Mutex, MutexGuard};
use tempfile::TempDir;

/// What the disk does, and what it has been asked.
#[derive(Default)]
pub struct Behaviour {
    pub writes: u64,
    pub reads: u64,
    /// The count of writes at which one fails, with half of it done.
    pub failing_write: Option<u64>,
    /// The count of writes at which one succeeds, and then fails to reach the device. The system
    /// reports that once to each file that was open then, and another thread has taken the report of
    /// the one that was written through.
    pub lost_write: Option<u64>,
    /// The count of reads at which one finds the end of the file.
    pub short_read: Option<u64>,
    /// Whether every write is refused for lack of space.
    pub full: bool,
    /// Whether every read finds the end of the file.
    pub unreadable: bool,
    /// Whether some writes and reads are held up.
    pub slow: bool,
    /// Every write and read is held up until then.
    pub busy_until: Option<Instant>,
    /// How many of those had their memory written by something else meanwhile.
    pub overtaken: u64,
}

const SLOW_EVERY: u64 = 13;
const SLOW_PAUSE: Duration = Duration::from_millis(2);

static DISKS: Mutex<Vec<(PathBuf, Arc<Mutex<Behaviour>>)>> = Mutex::new(Vec::new());

thread_local! {
    /// The open files that would report this thread's lost write.
    static WITNESSES: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
}

pub struct Disk {
    folder: TempDir,
    behaviour: Arc<Mutex<Behaviour>>,
}

impl Disk {
    pub fn new() -> Self {
        // Each write waits for the device, which for small pages on a real disk takes long.
        let in_memory = TempDir::new_in("/dev/shm").ok().filter(|_| !super::on_real_card());
        let folder = in_memory.unwrap_or_else(|| TempDir::new().unwrap());
        let disk = Self { folder, behaviour: Arc::default() };
        DISKS.lock().push((disk.path().canonicalize().unwrap(), disk.behaviour.clone()));
        disk
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn name(&self) -> &str {
        self.path().to_str().unwrap()
    }

    pub fn behaviour(&self) -> MutexGuard<'_, Behaviour> {
        self.behaviour.lock()
    }

    /// The file with no name that this process has open in the folder.
    pub fn spill_file(&self) -> Option<File> {
        let folder = self.path().canonicalize().unwrap();
        let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
        let inside = open.filter(|link| link.read_link().is_ok_and(|to| to.starts_with(&folder)));
        let files = inside.flat_map(|link| File::options().read(true).write(true).open(link));
        files.into_iter().find(|file| file.metadata().unwrap().nlink() == 0)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        DISKS.lock().retain(|(_, behaviour)| !Arc::ptr_eq(behaviour, &self.behaviour));
    }
}

fn path_of(file: c_int) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{file}")).ok()
}

fn others_with_the_path_of(file: c_int) -> Vec<c_int> {
    let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let (open, path) =
        (open.filter_map(|link| link.file_name().to_str()?.parse().ok()), path_of(file));
    open.filter(|other| *other != file && path_of(*other) == path).collect()
}

/// Finds the file's disk, and holds the call up if that is slow.
///
/// # Safety
///
/// `memory` must be readable.
unsafe fn reach_disk(file: c_int, memory: *const [u8]) -> Option<Arc<Mutex<Behaviour>>> {
    let path = path_of(file)?;
    let behaviour = DISKS.lock().iter().find(|(folder, _)| path.starts_with(folder))?.1.clone();
    let Behaviour { slow, busy_until, writes, reads, .. } = *behaviour.lock();
    let pause = (slow && (writes + reads).is_multiple_of(SLOW_EVERY)).then_some(SLOW_PAUSE);
    if let Some(pause) = pause.or_else(|| busy_until?.checked_duration_since(Instant::now())) {
        // SAFETY: the caller's promise.
        let snapshot = || unsafe { (*memory).to_vec() };
        let before = snapshot();
        std::thread::sleep(pause);
        behaviour.lock().overtaken += u64::from(before != snapshot());
    }
    Some(behaviour)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(
    file: c_int,
    from: *const c_void,
    len: usize,
    at: off64_t,
) -> ssize_t {
    let (mut len, mut error) = (len, None);
    // SAFETY: this is the caller's buffer.
    if let Some(behaviour) = unsafe { reach_disk(file, slice_from_raw_parts(from.cast(), len)) } {
        let mut behaviour = behaviour.lock();
        behaviour.writes += 1;
        if behaviour.full {
            (len, error) = (0, Some(libc::ENOSPC));
        } else if behaviour.failing_write == Some(behaviour.writes) {
            (len, error) = (len / 2, Some(libc::EIO));
        } else if behaviour.lost_write == Some(behaviour.writes) {
            WITNESSES.set(others_with_the_path_of(file));
            return len as ssize_t;
        }
    }
    // SAFETY: these are the caller's arguments, or less of its buffer, and `errno` is this thread's.
    unsafe {
        let written = libc::syscall(libc::SYS_pwrite64, file, from, len, at) as ssize_t;
        error.inspect(|code| *libc::__errno_location() = *code).map_or(written, |_| -1)
    }
}

#[unsafe(no_mangle)]
extern "C" fn sync_file_range(file: c_int, at: off64_t, len: off64_t, flags: c_uint) -> c_int {
    // SAFETY: the call takes no pointer, and `errno` is this thread's.
    unsafe {
        if WITNESSES.take().contains(&file) {
            *libc::__errno_location() = libc::EIO;
            return -1;
        }
        libc::syscall(libc::SYS_sync_file_range, file, at, len, flags) as c_int
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(file: c_int, to: *mut c_void, len: usize, at: off64_t) -> ssize_t {
    // SAFETY: this is the caller's buffer.
    let behaviour = unsafe { reach_disk(file, slice_from_raw_parts(to.cast(), len)) };
    let is_short = behaviour.is_some_and(|behaviour| {
        let mut behaviour = behaviour.lock();
        behaviour.reads += 1;
        behaviour.unreadable || behaviour.short_read == Some(behaviour.reads)
    });
    if is_short {
        0
    } else {
        // SAFETY: these are the caller's arguments.
        unsafe { libc::syscall(libc::SYS_pread64, file, to, len, at) as ssize_t }
    }
}
