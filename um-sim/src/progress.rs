//! How far each stream has got: fences, and the waits for them.
//!
//! Serving a fault needs every earlier step executed, and such a step may be waiting for the very
//! kernel that faulted. So while a fault is served, steps *overtake* kernels instead of waiting.
//! Until the overtaken kernels have ended, steps close the windows that they might be using.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::{Condvar, Mutex};
use um_core::backend::{Fence, Signal};
use um_core::{Error, ErrorKind, Result};

use um_core::host::Process;

thread_local! {
    /// The lane that this thread runs, or 0.
    pub(crate) static OWN_LANE: Cell<u64> = const { Cell::new(0) };
    /// What that lane belongs to.
    pub(crate) static OWN_PROGRESS: Cell<*const Progress> = const { Cell::new(std::ptr::null()) };
}

/// What the streams of one back end share.
#[derive(Default)]
pub(crate) struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    serving: bool,
    /// The latest overtaken point of each lane.
    overtaken: Vec<Point>,
}

impl Progress {
    /// Runs `serve` with steps allowed to overtake, including one that is waiting now.
    pub(crate) fn serving<T>(&self, serve: impl FnOnce() -> T) -> T {
        self.state.lock().serving = true;
        self.changed.notify_all();
        let outcome = serve();
        self.state.lock().serving = false;
        outcome
    }

    /// Waits for a step's fences, or overtakes them. Returns whether kernels that the engine takes
    /// for finished, or does not know of, may be using the windows.
    pub(crate) fn before_step(&self, after: &[Fence]) -> Result<bool> {
        for fence in after {
            match fence
                .downcast::<Point>()
                .filter(|point| std::ptr::eq(&*point.lane.progress, self))
            {
                Some(point) => self.reach(point),
                None => fence.wait()?,
            }
        }
        let mut state = self.state.lock();
        state.overtaken.retain(|point| !point.has_passed());
        Ok(state.serving || !state.overtaken.is_empty())
    }

    fn reach(&self, point: &Point) {
        let mut state = self.state.lock();
        while !point.has_passed() {
            if state.serving {
                match state.overtaken.iter_mut().find(|old| old.lane.id == point.lane.id) {
                    Some(old) => old.count = old.count.max(point.count),
                    None => state.overtaken.push(point.clone()),
                }
                return;
            }
            self.changed.wait(&mut state);
        }
    }

    /// Lets go of the lanes, which point back here.
    pub(crate) fn clear(&self) {
        self.state.lock().overtaken.clear();
    }
}

/// The counts of one stream's jobs, and its first failure not yet reported.
pub(crate) struct Lane {
    pub(crate) id: u64,
    pub(crate) process: Process,
    pub(crate) progress: Arc<Progress>,
    pub(crate) failure: Mutex<Option<Error>>,
    queued: AtomicU64,
    finished: AtomicU64,
}

impl Lane {
    pub(crate) fn new(progress: Arc<Progress>) -> Arc<Self> {
        let (failure, queued, finished) = Default::default();
        let (id, process) = (Fence::new_lane(), Process::current());
        Arc::new(Self { id, process, progress, failure, queued, finished })
    }

    /// Counts a job, before it is queued.
    pub(crate) fn begin(&self) {
        self.queued.fetch_add(1, SeqCst);
    }

    pub(crate) fn finish(&self) {
        // Under the lock, so that no waiter is between its check and its sleep.
        let state = self.progress.state.lock();
        self.finished.fetch_add(1, SeqCst);
        drop(state);
        self.progress.changed.notify_all();
    }

    /// The point after the jobs queued so far.
    pub(crate) fn end(self: &Arc<Self>) -> Point {
        Point { lane: self.clone(), count: self.queued.load(SeqCst) }
    }
}

/// The simulator's fence.
#[derive(Clone)]
pub(crate) struct Point {
    lane: Arc<Lane>,
    count: u64,
}

impl Signal for Point {
    fn lane(&self) -> u64 {
        self.lane.id
    }

    fn wait(&self) -> Result<()> {
        if self.has_passed() {
            return Ok(());
        }
        self.lane.process.check()?;
        if OWN_LANE.get() == self.lane.id {
            return Err(Error::new(ErrorKind::Conflict, "a kernel cannot wait for its own stream"));
        }
        let progress = &self.lane.progress;
        progress.changed.wait_while(&mut progress.state.lock(), |_| !self.has_passed());
        Ok(())
    }

    fn has_passed(&self) -> bool {
        self.lane.finished.load(SeqCst) >= self.count
    }
}
