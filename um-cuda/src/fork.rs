//! Noticing a fork. The child has neither the driver's memory nor the manager's threads.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use um_core::{Error, ErrorKind, Result};

/// How many forks lie between this process and the one that first opened a device.
static DEPTH: AtomicU32 = AtomicU32::new(0);

/// The process that opened some devices. Checking it makes no system call.
pub(crate) struct Opener(u32);

impl Opener {
    pub fn this_process() -> Self {
        extern "C" fn descend() {
            DEPTH.fetch_add(1, Relaxed);
        }
        static HOOK: Once = Once::new();
        // SAFETY: a child may change an atomic. The call fails only for want of memory.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(descend)) });
        Self(DEPTH.load(Relaxed))
    }

    pub fn check(&self) -> Result<()> {
        let message = "a forked process cannot use its parent's manager or CUDA context; spawn \
                       the process instead, and make a manager in it";
        match DEPTH.load(Relaxed) == self.0 {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::DeviceLost, message)),
        }
    }
}
