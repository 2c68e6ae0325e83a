//! A thread that makes a heap's deferred mappings before launches need them.
//!
//! Among write-backs a remap takes as long as a copy, but it holds up no other thread's launches.
//! The thread works on one page at a time, outside the lock. A launch maps whatever it has not reached.

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::window::{Next, Windows};
use crate::context::Context;

/// How soon it looks again at an address that is still in use.
const POLL: Duration = Duration::from_micros(200);

/// One device's windows, and the thread.
pub(super) struct Mapper {
    windows: Mutex<Windows>,
    has_work: Condvar,
    mapped: Condvar,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Mapper {
    pub fn new(windows: Windows) -> Arc<Self> {
        let (has_work, mapped, thread) = Default::default();
        Arc::new(Self { windows: Mutex::new(windows), has_work, mapped, thread })
    }

    /// Locks the windows for any change. The pages that are waiting are left to their launches.
    pub fn lock(&self) -> MutexGuard<'_, Windows> {
        self.windows.lock().forget_order();
        self.lock_at(&(0..u64::MAX))
    }

    /// Locks them for a change to the mappings at these addresses.
    pub fn lock_at(&self, addresses: &Range<u64>) -> MutexGuard<'_, Windows> {
        let mut windows = self.windows.lock();
        self.mapped.wait_while(&mut windows, |windows| windows.is_being_mapped(addresses));
        windows
    }

    /// Locks them for a call that changes no mapping but an alias.
    pub fn lock_beside(&self) -> MutexGuard<'_, Windows> {
        self.windows.lock()
    }

    pub fn try_lock_beside(&self) -> Option<MutexGuard<'_, Windows>> {
        self.windows.try_lock()
    }

    /// Says that mappings have been deferred.
    pub fn wake(&self) {
        self.has_work.notify_one();
    }

    /// With no thread, launches map everything.
    pub fn start(self: &Arc<Self>, context: &Arc<Context>) {
        let (mapper, context, mut thread) = (self.clone(), context.clone(), self.thread.lock());
        if thread.is_none() {
            self.windows.lock().maps_ahead = true;
            let builder = thread::Builder::new().name("um-mapper".into());
            *thread = builder.spawn(move || mapper.serve(&context)).ok();
            self.windows.lock().maps_ahead &= thread.is_some();
        }
    }

    pub fn stop(&self) {
        let mut thread = self.thread.lock();
        self.lock().maps_ahead = false;
        self.wake();
        thread.take().map(JoinHandle::join);
    }

    fn serve(&self, context: &Context) {
        let (current, mut windows) = (context.enter(), self.windows.lock());
        windows.maps_ahead &= current.is_ok();
        while windows.maps_ahead {
            match windows.begin_next() {
                Next::Nothing => self.has_work.wait(&mut windows),
                Next::InUse => drop(self.has_work.wait_for(&mut windows, POLL)),
                Next::Remap(mut remap) => {
                    // A failure is for the launch, which tries again.
                    let _ = MutexGuard::unlocked(&mut windows, || remap.run());
                    windows.end(remap);
                    self.mapped.notify_all();
                }
            }
        }
    }
}
