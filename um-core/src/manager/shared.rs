//! What a manager's handles, buffers and threads share, and the one way into the engine.
//!
//! `state` is never held while waiting for a fence or running a step, and users' memory is never
//! touched under it.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::allocator::Allocator;
use super::flushing::Unflushed;
use super::hazards::{Fences, wait_for};
use super::health::Health;
use super::lifetimes::Leftover;
use super::mover::{Mover, Opening};
use super::recording::Recording;
use super::reentry::Occupant;
use super::room::DiskErrors;
use super::supply::{Machine, Memory};
use super::tables::Tables;
use super::waits::Stopwatch;
use super::watchers::Watchers;
use crate::backend::{Backend, Capabilities, FaultHandler, Fence, Span};
use crate::engine::{Engine, Input};
use crate::record::Header;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Shared {
    pub backend: Arc<dyn Backend>,
    pub abilities: Capabilities,
    pub header: Header,
    pub(super) host_limit: u64,
    pub(super) synchronous: bool,
    pub(super) state: Mutex<State>,
    /// The thread that is running the engine, and so users' policies.
    pub(super) in_engine: Occupant,
    pub(super) mover: Mover,
    pub(super) memory: Arc<Memory>,
    pub(super) health: Arc<Health>,
    pub(super) stopwatch: Stopwatch,
    pub(super) unflushed: Unflushed,
    /// The back end holds this weakly.
    pub(super) _faults: Arc<dyn FaultHandler>,
}

pub(super) struct State {
    pub engine: Engine,
    pub allocator: Allocator,
    pub watchers: Watchers,
    pub recording: Recording,
    pub next_ticket: u64,
    pub leftovers: Vec<Leftover>,
    pub disk_errors: DiskErrors,
    /// The size of the open views of files, which are copies.
    pub copied_bytes: u64,
    pub tables: Tables,
    /// Whether a unified address has been handed out, so that faults can happen.
    pub exposed: bool,
    /// How many steps must have run before no freed bytes show at a unified address.
    pub concealed_at: u64,
    /// The heap's pages that were mapped within this many steps are ready for any kernel. After
    /// an allocation has failed, that is not known.
    pub heap_settled_at: Option<u64>,
    /// Kernels that were using bytes when those were erased, before faults could happen.
    pub users_of_erased: Vec<Fence>,
}

impl State {
    /// Fails if `ulimit` has no room for what the input may add to the tables of pages.
    pub fn admit(&mut self, input: &Input) -> Result<()> {
        self.tables.admit(&self.engine, input)
    }
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

impl Shared {
    pub fn page_bytes(&self) -> u64 {
        self.header.settings.page_bytes
    }

    /// Whether this thread is in one of the manager's policies or prefetchers.
    pub fn is_in_engine(&self) -> bool {
        self.in_engine.is_this_thread()
    }

    /// Whether the manager may be waiting for this thread.
    pub fn is_reentered(&self) -> bool {
        self.is_in_engine() || self.backend.is_in_kernel()
    }

    /// Locks the state for a call that needs a working device.
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.check_not_in_kernel()?;
        let mut state = self.enter()?;
        self.health.check()?;
        if !state.leftovers.is_empty() {
            self.finish_leftovers(&mut state)?;
        }
        Ok(state)
    }

    /// Locks the state, for a call that waits for nothing else.
    pub(super) fn enter(&self) -> Result<Locked<'_>> {
        self.backend.check_process()?;
        match self.state.try_lock() {
            Some(state) => Ok(state),
            None if self.is_in_engine() => {
                let message = "a policy or a prefetcher cannot call its own manager";
                Err(Error::new(ErrorKind::Conflict, message))
            }
            None => Ok(self.state.lock()),
        }
    }

    /// Like `enter`, for a call that has no error to give. The engine catches the panic, and a
    /// forked child gets `None`.
    pub(super) fn enter_or_panic(&self) -> Option<Locked<'_>> {
        self.backend.check_process().ok()?;
        Some(self.enter().unwrap_or_else(|error| panic!("{error}")))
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

    /// Gives the engine an input and queues its steps. Returns how many steps must have run.
    pub(super) fn apply(&self, state: &mut State, input: &Input) -> Result<u64> {
        let mut machine = Machine::new(
            &*self.backend,
            &self.memory,
            &self.stopwatch,
            &state.tables,
            self.page_bytes(),
        );
        let ready_at = self.in_engine.during(|| state.engine.apply(input, &mut machine));
        self.mover.push(state.engine.steps());
        state.recording.write(|writer| writer.record(input, &machine.refusals));
        state.watchers.tell(state.engine.events(), &state.allocator);
        if ready_at.is_err() {
            self.mover.wake();
        }
        self.health.watch(ready_at)
    }

    pub(super) fn unlocked<T>(
        &self,
        state: &mut Locked<'_>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.health.watch(MutexGuard::unlocked(state, call))
    }

    pub(super) fn wait_for(&self, state: &mut Locked<'_>, fences: &[Fence]) -> Result<()> {
        if fences.is_empty() {
            return Ok(());
        }
        self.unlocked(state, || self.stopwatch.time(|| wait_for(fences)))
    }

    /// Returns when `count` steps have been started, and leaves the slow ones among the rest to
    /// the mover thread.
    pub(super) fn drive(&self, state: &mut Locked<'_>, count: u64) -> Result<()> {
        self.drive_for(state, count, None)
    }

    /// The same, for a lease that is being opened.
    pub(super) fn drive_for(
        &self,
        state: &mut Locked<'_>,
        count: u64,
        lease: Option<&Opening>,
    ) -> Result<()> {
        let (started, queued) = self.mover.counts();
        if started == queued {
            return Ok(());
        }
        self.unlocked(state, || {
            if started < count {
                self.stopwatch.time(|| self.mover.run_to(count, lease))?;
            }
            self.mover.run_quick();
            Ok(())
        })
    }

    /// Returns when every step queued so far has been started.
    pub(super) fn drain(&self, state: &mut Locked<'_>) -> Result<()> {
        self.drive(state, self.mover.counts().1)
    }

    /// Waits for every queued step and all work on the devices.
    pub(super) fn quiesce(&self, state: &mut Locked<'_>) -> Result<()> {
        self.drain(state)?;
        self.unlocked(state, || self.backend.synchronize())
    }

    /// Waits for the work on these bytes that a use of them must follow. When it returns, no lease
    /// on them has ended since.
    pub(super) fn settle(&self, state: &mut Locked<'_>, span: Span, writes: bool) -> Result<()> {
        // A driver that fails queries never says that a fence has passed, even after a wait.
        let mut awaited = Fences::new();
        loop {
            let mut fences = Fences::new();
            self.mover.hazards().collect(span, writes, None, &mut fences);
            fences.retain(|fence| !fence.has_passed() && !awaited.contains(fence));
            if fences.is_empty() {
                return Ok(());
            }
            self.wait_for(state, &fences)?;
            awaited.extend(fences);
        }
    }
}
