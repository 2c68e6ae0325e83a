//! Calls from users' code that the manager is itself waiting for: a policy or a prefetcher, which
//! runs under its lock, and a simulator kernel, which its steps wait for.
//!
//! Such a call could only hang. So it is refused, and a drop is finished on another thread.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The thread, if any, that is in some stretch of code which only one can be in.
#[derive(Default)]
pub(super) struct Occupant(AtomicUsize);

impl Occupant {
    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        self.0.store(this_thread(), Relaxed);
        let result = call();
        self.0.store(0, Relaxed);
        result
    }

    pub fn is_this_thread(&self) -> bool {
        self.0.load(Relaxed) == this_thread()
    }
}

/// A number above 0 that no other running thread has.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Runs `work` on a new thread. If none can be started, what it owns is leaked.
pub(crate) fn hand_off(work: impl FnOnce() + Send + 'static) {
    let work = ManuallyDrop::new(work);
    let _ = std::thread::Builder::new().spawn(move || ManuallyDrop::into_inner(work)());
}
