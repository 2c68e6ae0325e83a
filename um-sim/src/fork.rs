//! Ends service in a forked child.
//!
//! A child has none of our threads or shared mappings, but it shares the memory files, so anything
//! it did to them would corrupt its parent. What it inherits is refused and never freed. It may
//! start simulators of its own.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use um_core::{Error, ErrorKind, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Names the process that made something, without a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(pub(crate) u32);

impl Process {
    pub(crate) fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    pub(crate) fn is_current(self) -> bool {
        self == Self::current()
    }

    pub(crate) fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let message = "a forked process cannot use its parent's manager; make a new one in it";
        Err(Error::new(ErrorKind::DeviceLost, message))
    }
}

/// Starts counting forks. Called once.
pub(crate) fn watch() -> std::io::Result<()> {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    // SAFETY: the hook only changes an atomic, which is allowed after a fork.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}
