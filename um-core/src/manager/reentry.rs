//! Calls from users' code that the manager is itself waiting for: a policy or a prefetcher, which
//! runs under its lock, and a simulator kernel, which its steps wait for.
//!
//! Such a call could only hang. So it is refused, and a drop is finished on another thread.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use super::shared::{Locked, Shared};
use crate::{Error, ErrorKind, Result};

/// A number above 0 that no other running thread has.
pub(super) fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Runs `work` on a new thread. If none can be started, what it owns is leaked.
pub(crate) fn hand_off(work: impl FnOnce() + Send + 'static) {
    let work = ManuallyDrop::new(work);
    let _ = std::thread::Builder::new().spawn(move || ManuallyDrop::into_inner(work)());
}

impl Shared {
    /// Whether this thread is in one of the manager's policies or prefetchers.
    pub fn is_in_engine(&self) -> bool {
        self.in_engine.load(Relaxed) == this_thread()
    }

    /// Whether the manager may be waiting for this thread.
    pub fn is_reentered(&self) -> bool {
        self.is_in_engine() || self.backend.is_in_kernel()
    }

    /// Locks the state, for a call that waits for nothing else.
    pub(super) fn enter(&self) -> Result<Locked<'_>> {
        match self.state.try_lock() {
            Some(state) => Ok(state),
            None if self.is_in_engine() => {
                let message = "a policy or a prefetcher cannot call its own manager";
                Err(Error::new(ErrorKind::Conflict, message))
            }
            None => Ok(self.state.lock()),
        }
    }

    /// Like `enter`, for a call that has no error to give. The engine catches the panic.
    pub(super) fn enter_or_panic(&self) -> Locked<'_> {
        self.enter().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Refuses a call that may wait for kernels, if it comes from one.
    pub(super) fn check_not_in_kernel(&self) -> Result<()> {
        if self.backend.is_in_kernel() {
            let message = "a kernel cannot call its own manager, which may be waiting for it; \
                           lease what it needs before launching it";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }
}
