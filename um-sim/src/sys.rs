//! The system calls that change the address space, and futexes.

use std::io;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, c_int};
use um_core::{Error, ErrorKind, Result, format_size};

use crate::limits;

/// The size of a huge page on common machines. Memory is aligned to it, so that it can use them.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

const UNBACKED: c_int = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// What a mapping allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protection {
    None,
    Read,
    Write,
}

impl Protection {
    pub(crate) fn open(writable: bool) -> Self {
        if writable { Self::Write } else { Self::Read }
    }
}

/// Makes a system call that returns -1 on failure, and names the operation in the error.
pub(crate) fn call(what: &str, bytes: usize, call: impl FnOnce() -> isize) -> Result<usize> {
    #[cfg(test)]
    let call = || if crate::tests::call_fails() { -1 } else { call() };
    let cause = match call() {
        -1 => io::Error::last_os_error(),
        result => return Ok(result as usize),
    };
    let mut message = format!("the simulator cannot {what} {}", format_size(bytes as u64));
    let mut kind = ErrorKind::Driver;
    if matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::ENOSPC)) {
        kind = ErrorKind::OutOfHostMemory;
        message += &format!(
            ": the process is out of memory, addresses or mappings (vm.max_map_count is {}; \
             larger pages need fewer){}",
            limits::map_count(),
            um_core::host::limits_in_force()
        );
    }
    Err(Error::with_source(kind, message, cause))
}

/// Addresses that we own, unmapped on drop. They fault until something is mapped there.
pub(crate) struct Reservation {
    base: usize,
    length: usize,
    start: usize,
}

impl Reservation {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let length = bytes.saturating_add(HUGE_PAGE);
        // SAFETY: without MAP_FIXED the kernel picks addresses that nothing uses.
        let base = call("reserve addresses for", bytes, || unsafe {
            libc::mmap(ptr::null_mut(), length, PROT_NONE, UNBACKED, -1, 0) as isize
        })?;
        Ok(Self { base, length, start: base.next_multiple_of(HUGE_PAGE) })
    }

    pub(crate) fn start(&self) -> usize {
        self.start
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its owner has ended every use of it.
        unsafe { libc::munmap(self.base as _, self.length) };
    }
}

/// Maps part of a memory file, closed to every access until a fork can no longer inherit it.
///
/// # Safety
///
/// The range must lie in a live [`Reservation`].
pub(crate) unsafe fn attach(address: usize, bytes: usize, file: RawFd, offset: u64) -> Result<()> {
    let flags = MAP_SHARED | MAP_FIXED | MAP_NORESERVE;
    // SAFETY: the caller owns the range.
    call("map", bytes, || unsafe {
        libc::mmap(address as _, bytes, PROT_NONE, flags, file, offset as _) as isize
    })?;
    // SAFETY: the advice changes nothing in this process.
    call("hide from forks", bytes, || unsafe {
        libc::madvise(address as _, bytes, libc::MADV_DONTFORK) as isize
    })
    .map(drop)
}

/// Returns a range to its reserved state.
///
/// # Safety
///
/// The range must lie in a live [`Reservation`].
pub(crate) unsafe fn detach(address: usize, bytes: usize) -> Result<()> {
    // SAFETY: the caller owns the range.
    call("unmap", bytes, || unsafe {
        libc::mmap(address as _, bytes, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0) as isize
    })
    .map(drop)
}

/// Sets a range's protection, and its protection key if one is given.
///
/// # Safety
///
/// The range must lie in a live [`Reservation`].
pub(crate) unsafe fn protect(
    address: usize,
    bytes: usize,
    protection: Protection,
    key: Option<u8>,
) -> Result<()> {
    let bits = match protection {
        Protection::None => PROT_NONE,
        Protection::Read => libc::PROT_READ,
        Protection::Write => libc::PROT_READ | libc::PROT_WRITE,
    };
    // SAFETY: the caller owns the range.
    call("protect", bytes, || unsafe {
        match key {
            Some(key) => {
                let (bits, key) = (bits as usize, usize::from(key));
                libc::syscall(libc::SYS_pkey_mprotect, address, bytes, bits, key) as isize
            }
            None => libc::mprotect(address as _, bytes, bits) as isize,
        }
    })
    .map(drop)
}

/// Fills the page tables of a mapped range in one call. Old kernels refuse, which only costs time.
pub(crate) fn populate(address: usize, bytes: usize) {
    let start = address & !(limits::os_page() - 1);
    // SAFETY: the advice acts like reading the range, and reports what a read would die of.
    unsafe { libc::madvise(start as _, address + bytes - start, libc::MADV_POPULATE_READ) };
}

/// Gives memory to a range of an alias that is about to be filled. Huge pages make mapping it ten
/// times cheaper; where the kernel has none to give, this only fills the page tables.
pub(crate) fn prepare(address: usize, bytes: usize) {
    const MADV_COLLAPSE: c_int = 25;
    if (address | bytes).is_multiple_of(HUGE_PAGE) {
        // The kernel does not collapse a range that is wholly a hole.
        (address..address + bytes).step_by(HUGE_PAGE).for_each(|start| populate(start, 1));
        // SAFETY: the advice keeps the contents.
        if unsafe { libc::madvise(address as _, bytes, MADV_COLLAPSE) } == 0 {
            return;
        }
    }
    populate(address, bytes);
}

/// Sleeps while `word` holds `value`. It may return early. Safe in a signal handler.
pub(crate) fn futex_wait(word: &AtomicU32, value: u32, limit: Option<Duration>) {
    let limit = limit.map(|limit| libc::timespec {
        tv_sec: limit.as_secs() as _,
        tv_nsec: limit.subsec_nanos().into(),
    });
    let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel only reads the word and the limit, which outlive the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, limit) };
}

/// Wakes a sleeper on `word`, which may be gone by now. Safe in a signal handler.
pub(crate) fn futex_wake(word: *const AtomicU32) {
    // SAFETY: the kernel uses the address as a name, and does not touch the memory.
    unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, 1) };
}

/// The core that this thread is on. Safe in a signal handler.
pub(crate) fn core() -> i32 {
    // SAFETY: the call has no argument.
    unsafe { libc::sched_getcpu() }
}

/// Writes to standard error with no lock, which a faulting thread might hold. Safe in a handler.
pub(crate) fn report(message: &str) {
    // SAFETY: the pointer and length are those of a live string.
    unsafe { libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len()) };
}
