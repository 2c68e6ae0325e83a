//! What a manager's handles, buffers and threads share, and the one way into the engine.
//!
//! `state` is never held while waiting for a fence or running a step, and users' memory is never
//! touched under it. `host_pages` is locked after `state` or alone.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::hazards::{Fences, Hazards, wait_for};
use super::host_pages::HostPages;
use super::leftovers::Leftover;
use super::mover::Queue;
use super::reentry::this_thread;
use super::regions::Regions;
use super::watchers::Watchers;
use crate::backend::{Backend, Capabilities, FaultHandler, Fence, Frame, Quota, Span};
use crate::engine::{Engine, Input, Supply};
use crate::record::{Header, Refusal, Writer};
use crate::{Error, ErrorKind, Result, format_size};

pub(crate) struct Shared {
    pub backend: Box<dyn Backend>,
    pub abilities: Capabilities,
    pub header: Header,
    pub(super) host_limit: u64,
    pub(super) synchronous: bool,
    pub(super) pinned: Arc<Quota>,
    pub(super) state: Mutex<State>,
    /// The thread that is running the engine, and so users' policies, or 0.
    pub(super) in_engine: AtomicUsize,
    pub(super) host_pages: Mutex<HostPages>,
    /// Signals that a step has ended.
    pub(super) progress: Condvar,
    /// Signals that the mover thread has work.
    pub(super) work: Condvar,
    /// The back end holds this weakly.
    pub(super) _faults: Arc<dyn FaultHandler>,
}

pub(super) struct State {
    pub engine: Engine,
    pub queue: Queue,
    pub hazards: Hazards,
    pub regions: Regions,
    pub watchers: Watchers,
    pub recording: Recording,
    pub next_ticket: u64,
    pub lost: Option<Error>,
    pub leftovers: Vec<Leftover>,
    /// Whether a unified address has been handed out, so that faults can happen.
    pub exposed: bool,
    /// How many steps must have run before no freed bytes show at a unified address.
    pub concealed_at: u64,
    /// Kernels that were using bytes when those were erased, before faults could happen.
    pub users_of_erased: Vec<Fence>,
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

/// A failed write ends the recording, not the run.
pub(super) struct Recording(pub std::io::Result<Option<Writer<Box<dyn Write + Send>>>>);

impl Recording {
    pub fn is_on(&self) -> bool {
        matches!(self.0, Ok(Some(_)))
    }

    pub fn write(
        &mut self,
        call: impl FnOnce(&mut Writer<Box<dyn Write + Send>>) -> std::io::Result<()>,
    ) {
        if let Ok(Some(writer)) = &mut self.0
            && let Err(cause) = call(writer)
        {
            tracing::warn!(%cause, "the recording has stopped");
            self.0 = Err(cause);
        }
    }

    pub fn finish(&mut self) -> Result<()> {
        let writer = std::mem::replace(&mut self.0, Ok(None));
        let finished = writer.and_then(|writer| writer.map(Writer::finish).transpose());
        finished.map(drop).map_err(unwritable)
    }
}

pub(super) fn unwritable(cause: std::io::Error) -> Error {
    Error::with_source(ErrorKind::Io, "cannot write the recording", cause)
}

impl State {
    /// Passes a result through, and remembers if it says that the device is gone.
    pub fn watch<T>(&mut self, result: Result<T>) -> Result<T> {
        if let Err(error) = &result
            && error.kind() == ErrorKind::DeviceLost
        {
            self.lost.get_or_insert_with(|| error.clone());
        }
        result
    }
}

impl Shared {
    pub fn page_bytes(&self) -> u64 {
        self.header.settings.page_bytes
    }

    /// Locks the state for a call that needs a working device.
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.backend.check_process()?;
        self.check_not_in_kernel()?;
        let mut state = self.enter()?;
        if state.lost.is_none() && !state.leftovers.is_empty() {
            self.finish_leftovers(&mut state)?;
        }
        state.lost.clone().map_or(Ok(state), Err)
    }

    /// Gives the engine an input and queues its steps. Returns how many steps must have run.
    pub(super) fn apply(&self, state: &mut State, input: &Input) -> Result<u64> {
        let mut machine = Machine { shared: self, asked: 0, refusals: Vec::new() };
        self.in_engine.store(this_thread(), Relaxed);
        let ready_at = state.engine.apply(input, &mut machine);
        self.in_engine.store(0, Relaxed);
        state.queue.extend(state.engine.steps());
        state.recording.write(|writer| writer.record(input, &machine.refusals));
        state.watchers.tell(state.engine.events(), &state.regions);
        if ready_at.is_err() {
            self.wake_mover(state);
        }
        state.watch(ready_at)
    }

    /// Like `apply`, for an input that may need host memory. Freed memory counts against the limits
    /// until its last users have finished, so a refusal is final only after waiting for them.
    /// `prepare` runs right before each attempt, and may unlock the state to wait.
    pub(super) fn apply_patiently(
        &self,
        state: &mut Locked<'_>,
        input: &Input,
        mut prepare: impl FnMut(&mut Locked<'_>) -> Result<()>,
    ) -> Result<u64> {
        prepare(state)?;
        match self.apply(state, input) {
            Err(error) if error.kind() == ErrorKind::OutOfHostMemory => {
                self.drain(state)?;
                let last_users = self.host_pages.lock().last_users();
                self.unlocked(state, || wait_for(&last_users))?;
                prepare(state)?;
                self.apply(state, input)
            }
            other => other,
        }
    }

    pub(super) fn unlocked<T>(
        &self,
        state: &mut Locked<'_>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let result = MutexGuard::unlocked(state, call);
        state.watch(result)
    }

    /// Waits for every queued step and all work on the devices.
    pub(super) fn quiesce(&self, state: &mut Locked<'_>) -> Result<()> {
        self.drain(state)?;
        self.unlocked(state, || self.backend.synchronize())
    }

    /// Waits for the work on these bytes that a use of them must follow. When it returns, none has
    /// been added since.
    pub(super) fn settle(&self, state: &mut Locked<'_>, span: Span, writes: bool) -> Result<()> {
        // A driver that fails queries never says that a fence has passed, even after a wait.
        let mut awaited = Fences::new();
        loop {
            let mut fences = Fences::new();
            state.hazards.collect(span, writes, None, &mut fences);
            fences.retain(|fence| !fence.has_passed() && !awaited.contains(fence));
            if fences.is_empty() {
                return Ok(());
            }
            self.unlocked(state, || wait_for(&fences))?;
            awaited.extend(fences);
        }
    }
}

struct Machine<'a> {
    shared: &'a Shared,
    asked: u64,
    refusals: Vec<Refusal>,
}

impl Machine<'_> {
    fn answer(&mut self, result: Result<()>) -> Result<()> {
        if let Err(error) = &result {
            self.refusals.push(Refusal { request: self.asked, kind: error.kind() });
        }
        self.asked += 1;
        result
    }

    fn stage(&self, frame: Frame) -> Result<()> {
        let (pinned, bytes) = (&self.shared.pinned, self.shared.page_bytes());
        if !pinned.take(bytes) {
            return Err(Error::new(
                ErrorKind::OutOfHostMemory,
                format!(
                    "the part of this lease that exceeds the budget must be staged in host memory, \
                     and passes the pinned limit of {}; lease it in chunks, or raise the limit",
                    format_size(pinned.limit())
                ),
            ));
        }
        self.shared.backend.create_frame(frame).inspect_err(|_| pinned.give_back(bytes))
    }
}

impl Supply for Machine<'_> {
    fn frame(&mut self, frame: Frame) -> Result<()> {
        let made =
            if frame.staged { self.stage(frame) } else { self.shared.backend.create_frame(frame) };
        self.answer(made)
    }

    fn host_page(&mut self, page: Span) -> Result<()> {
        let committed = self.shared.host_pages.lock().commit(page, &*self.shared.backend);
        self.answer(committed)
    }
}
