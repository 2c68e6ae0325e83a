//! Running the engine's steps, one at a time and in order.
//!
//! A caller runs the steps that it needs, and any quick ones after them; the mover thread runs the
//! rest. A step that fails stays at the head of the queue and is tried again by the next caller who
//! needs it. So the engine never has to undo a decision, and a failure loses nothing.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::hazards::Fences;
use super::shared::{Locked, Shared, State};
use crate::backend::{Backing, Fence, Span, Step};
use crate::engine::{Input, RegionKind};
use crate::span_map::SpanMap;
use crate::{Device, Location, Result};

/// How often an idle mover thread flushes a recording.
const FLUSH_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Queue {
    steps: VecDeque<Step>,
    done: u64,
    /// Whether a thread has taken the step after the last one done.
    running: bool,
    /// Whether that step has failed, so that the mover thread leaves it alone.
    stalled: bool,
    pub closing: bool,
    /// The last users of each unmapped frame.
    frames: FxHashMap<u32, Fences>,
    /// Copies from files whose outcome nobody has checked, for each device.
    file_reads: FxHashMap<Device, SpanMap<Option<Fence>>>,
}

impl Queue {
    pub fn extend(&mut self, steps: impl Iterator<Item = Step>) {
        self.steps.extend(steps);
    }

    pub fn forget_file(&mut self, span: Span) {
        self.file_reads.values_mut().for_each(|reads| reads.clear(span));
    }
}

fn frame_ids(backing: &[Backing]) -> impl Iterator<Item = Option<u32>> {
    backing.iter().map(|backing| match backing {
        Backing::Frame(frame) => Some(frame.id),
        Backing::Host => None,
    })
}

impl Shared {
    /// Returns when `count` steps have been started, and leaves the slow ones among the rest to
    /// the mover thread.
    pub(super) fn drive(&self, state: &mut Locked<'_>, count: u64) -> Result<()> {
        while state.queue.done < count {
            if let Some(lost) = &state.lost {
                return Err(lost.clone());
            }
            if state.queue.running {
                self.progress.wait(state);
            } else {
                self.run_next(state)?;
            }
        }
        // Another thread in the driver would hold up this one's launches for longer than these take.
        // A failure is for whoever needs the step.
        while !state.queue.running
            && !state.queue.stalled
            && state.queue.steps.front().is_some_and(|step| self.backend.is_quick(step))
            && self.run_next(state).is_ok()
        {}
        self.wake_mover(state);
        Ok(())
    }

    /// Returns when every step queued so far has been started.
    pub(super) fn drain(&self, state: &mut Locked<'_>) -> Result<()> {
        let queue = &state.queue;
        let count = queue.done + u64::from(queue.running) + queue.steps.len() as u64;
        self.drive(state, count)
    }

    pub(super) fn wake_mover(&self, state: &State) {
        if !state.queue.steps.is_empty() {
            self.work.notify_one();
        }
    }

    /// The body of the mover thread.
    pub(super) fn move_pages(&self) {
        let mut state = self.state.lock();
        while !state.queue.closing {
            let queue = &state.queue;
            if !queue.steps.is_empty() && !queue.running && !queue.stalled {
                if let Err(error) = self.run_next(&mut state) {
                    tracing::warn!(%error, "a step failed, and will be tried again when it is needed");
                }
            } else if !state.recording.is_on() {
                self.work.wait(&mut state);
            } else if self.work.wait_for(&mut state, FLUSH_PERIOD).timed_out() {
                state.recording.write(|writer| writer.flush());
            }
        }
    }

    fn run_next(&self, state: &mut Locked<'_>) -> Result<()> {
        let Some(step) = state.queue.steps.pop_front() else { return Ok(()) };
        let after = state.fences_before(&step);
        // Gathered now: by the time an unmapping has run, its bytes may have other users.
        let per_frame: Vec<(u32, Fences)> = match &step {
            Step::Unmap { span, backing, .. } => frame_ids(backing)
                .zip(span.split(self.page_bytes()))
                .filter_map(|(id, page)| Some((id?, state.hazards.all(page))))
                .collect(),
            _ => Vec::new(),
        };
        state.queue.running = true;
        let outcome = self.unlocked(state, || self.execute(&step, &after));
        state.queue.running = false;
        state.queue.stalled = outcome.is_err();
        self.progress.notify_all();
        match outcome {
            Ok(fence) => {
                state.queue.done += 1;
                state.queue.frames.extend(per_frame);
                state.note_started(&step, fence, &after);
                Ok(())
            }
            Err(error) => {
                state.queue.steps.push_front(step);
                Err(error)
            }
        }
    }

    fn execute(&self, step: &Step, after: &Fences) -> Result<Option<Fence>> {
        let _span = tracing::trace_span!("step", ?step).entered();
        if let Step::ReleaseHost(page) = *step {
            self.host_pages.lock().release(page, after.clone(), &*self.backend);
            return Ok(None);
        }
        let fence = self.backend.execute(step, after)?;
        if matches!(step, Step::DestroyFrame(frame) if frame.staged) {
            self.pinned.give_back(self.page_bytes());
        }
        Ok(fence)
    }

    /// Fails if the device's copy of these bytes could not be read from their file. The next lease
    /// then reads them again.
    pub(super) fn check_file_reads(
        &self,
        state: &mut Locked<'_>,
        span: Span,
        device: Device,
    ) -> Result<()> {
        let Some(reads) = state.queue.file_reads.get(&device) else { return Ok(()) };
        let unchecked: Vec<(Span, Fence)> =
            reads.stored(span).filter_map(|(run, fence)| Some((run, fence.clone()?))).collect();
        let mut outcome = Ok(());
        for (run, fence) in unchecked {
            let failure = self.unlocked(state, || Ok(fence.failure()))?;
            let reads = state.queue.file_reads.entry(device).or_default();
            // A failure stays on record until a new copy replaces it, for others who hold the range.
            if let Some(error) = failure {
                self.apply(state, &Input::Invalidate(run, device))?;
                outcome = Err(error);
            } else {
                reads.update(run, |read| drop(read.take_if(|read| *read == fence)));
            }
        }
        state.watch(outcome)
    }
}

impl State {
    fn fences_before(&self, step: &Step) -> Fences {
        let last_users = |id| self.queue.frames.get(&id).into_iter().flatten().cloned();
        match step {
            Step::Map { backing, .. } => {
                frame_ids(backing).flatten().flat_map(last_users).collect()
            }
            Step::DestroyFrame(frame) => last_users(frame.id).collect(),
            Step::Unmap { span, .. }
            | Step::Copy { span, .. }
            | Step::Zero { span, .. }
            | Step::Discard { span }
            | Step::ReleaseHost(span) => self.hazards.all(*span),
            Step::Regrant { .. } | Step::Expose { .. } | Step::Conceal { .. } => Fences::new(),
        }
    }

    fn note_started(&mut self, step: &Step, fence: Option<Fence>, after: &[Fence]) {
        match *step {
            Step::Map { ref backing, .. } => {
                frame_ids(backing).flatten().for_each(|id| drop(self.queue.frames.remove(&id)));
            }
            Step::DestroyFrame(frame) => drop(self.queue.frames.remove(&frame.id)),
            Step::Copy { span, .. } | Step::Zero { span, .. } | Step::Discard { span } => {
                if let Some(fence) = &fence {
                    self.hazards.stepped(span, fence, after);
                }
                if let Step::Copy { to: Location::Device(device), .. } = *step
                    && self.regions.get(span.region()).is_some_and(|r| r.kind == RegionKind::File)
                {
                    self.queue.file_reads.entry(device).or_default().set(span, fence);
                }
            }
            _ => {}
        }
    }
}
