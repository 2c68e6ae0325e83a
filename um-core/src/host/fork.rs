//! Noticing a fork.
//!
//! A child has none of our threads, so a lock that one held stays held. It has none of the driver's
//! memory either, but it shares our files, so anything that it did to them would corrupt its
//! parent. What it inherits is refused and never freed. It may make managers of its own.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::{Error, ErrorKind, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Names the process that made something, without a system call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(pub u32);

impl Process {
    /// This process. From the first call on, forks are noticed.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        // Not a `Once`, which a fork could catch half done. A second hook does no harm.
        static HOOKED: AtomicBool = AtomicBool::new(false);
        if !HOOKED.load(SeqCst) {
            // SAFETY: a child may change an atomic.
            HOOKED.store(unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0, SeqCst);
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether there has been no fork since. Safe in a signal handler.
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    /// Fails in a forked child.
    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let message = "a forked process cannot use its parent's manager; make a new one in it, \
                       and for CUDA spawn the process instead of forking";
        Err(Error::new(ErrorKind::DeviceLost, message))
    }
}

/// A lock for a `static`. A forked child that finds it held starts again from `T::default()`.
#[derive(Debug, Default)]
pub struct ProcessLock<T: 'static>(AtomicPtr<Owned<T>>, PhantomData<RwLock<T>>);

struct Owned<T> {
    by: AtomicU32,
    value: RwLock<T>,
}

impl<T: Default> ProcessLock<T> {
    /// It holds `T::default()`, which is never dropped.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// Locks it for reading.
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.own().read()
    }

    /// Locks it for writing.
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.own().write()
    }

    fn own(&self) -> &RwLock<T> {
        let Process(this) = Process::current();
        loop {
            let present = self.0.load(SeqCst);
            // SAFETY: it is null, or a box that is never freed.
            if let Some(Owned { by, value }) = unsafe { present.as_ref() } {
                // A thread of this process marks the lock before it takes it.
                if by.load(SeqCst) != this && !value.is_locked() {
                    by.store(this, SeqCst);
                }
                if by.load(SeqCst) == this {
                    return value;
                }
            }
            let fresh = Box::new(Owned { by: this.into(), value: RwLock::default() });
            // The loser of a race leaks an empty value, once.
            let _ = self.0.compare_exchange(present, Box::into_raw(fresh), SeqCst, SeqCst);
        }
    }
}

#[test]
fn a_child_keeps_a_free_value_and_does_not_wait_for_a_held_one() {
    static VALUES: [ProcessLock<u32>; 2] = [const { ProcessLock::new() }; 2];
    VALUES.iter().for_each(|value| *value.write() = 7);
    let (parent, _held, mut status) = (Process::current(), VALUES[1].write(), 0);
    // SAFETY: the child only allocates and takes these locks.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            let seen = (*VALUES[0].read(), *VALUES[1].read(), parent.is_current());
            libc::_exit((seen != (7, 0, false)).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!((status, parent.is_current()), (0, true));
}
