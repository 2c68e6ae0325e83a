//! Running the engine's steps, one at a time and in order.
//!
//! A caller runs the steps that it needs, and any quick ones after them; the mover thread runs the
//! rest, unless a fault's service thread has time for them. A step that fails stays at the head of the queue and is tried again by the next caller who
//! needs it. So the engine never has to undo a decision, and a failure loses nothing.
//!
//! The mover's lock is taken after the manager's or alone, and is never held while a step runs.

mod unpacking;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, MappedMutexGuard, Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::unpacking::Opening;
use super::hazards::{Fences, Hazards, wait_for};
use super::health::Health;
use super::supply::Memory;
use crate::backend::{Backend, Backing, DiskStep, Fence, PackStep, Packer, RegionId, Span, Step};
use crate::span_map::SpanMap;
use crate::{Device, Error, Location, Result};

/// How often an idle mover thread does its chore.
const CHORE_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Mover {
    backend: Arc<dyn Backend>,
    memory: Arc<Memory>,
    health: Arc<Health>,
    page_bytes: u64,
    queue: Mutex<Queue>,
    /// Signals that a step has ended.
    progress: Condvar,
    /// Signals that the mover thread has work.
    work: Condvar,
}

#[derive(Default)]
struct Queue {
    steps: VecDeque<Step>,
    done: u64,
    /// Whether a thread has taken the step after the last one done.
    running: bool,
    /// Whether that step has failed, so that the mover thread leaves it alone.
    stalled: bool,
    /// Whether it left a kernel on a lease's stream, with no fence for its next try to follow.
    unfenced: bool,
    closing: bool,
    hazards: Hazards,
    /// The last users of each unmapped frame.
    frames: FxHashMap<u32, Fences>,
    /// Whether there has been a shelf, so that frames may be filled by unpacking.
    packs: bool,
    /// Whether the back end ends each step before the next, having waited for its fences.
    steps_wait: bool,
    /// The fence after which each awaited size is known.
    sizes: FxHashMap<u64, Fence>,
    files: FxHashSet<RegionId>,
    /// Copies from those files whose outcome nobody has checked, for each device.
    file_reads: FxHashMap<Device, SpanMap<Option<Fence>>>,
}

fn frame_ids(backing: &[Backing]) -> impl Iterator<Item = Option<u32>> {
    backing.iter().map(|backing| match backing {
        Backing::Frame(frame) => Some(frame.id),
        Backing::Host => None,
    })
}

impl Mover {
    pub fn new(
        backend: Arc<dyn Backend>,
        memory: Arc<Memory>,
        health: Arc<Health>,
        page_bytes: u64,
    ) -> Self {
        let queue =
            Mutex::new(Queue { steps_wait: backend.capabilities().faults, ..Queue::default() });
        let (progress, work) = Default::default();
        Self { backend, memory, health, page_bytes, queue, progress, work }
    }

    pub fn hazards(&self) -> MappedMutexGuard<'_, Hazards> {
        MutexGuard::map(self.queue.lock(), |queue| &mut queue.hazards)
    }

    pub fn push(&self, steps: impl ExactSizeIterator<Item = Step>) {
        if steps.len() > 0 {
            self.queue.lock().steps.extend(steps);
        }
    }

    /// How many steps have been started, and how many have been queued.
    pub fn counts(&self) -> (u64, u64) {
        let queue = self.queue.lock();
        (queue.done, queue.done + u64::from(queue.running) + queue.steps.len() as u64)
    }

    /// Returns when `count` steps have been started, for a `lease` if there is one.
    pub fn run_to(&self, count: u64, lease: Option<&Opening>) -> Result<()> {
        let mut queue = self.queue.lock();
        while queue.done < count {
            self.health.check()?;
            if queue.running {
                self.progress.wait(&mut queue);
                continue;
            }
            match lease.map(|lease| (lease, self.unpackings_for(lease, &queue))) {
                Some((lease, steps)) if !steps.is_empty() => {
                    self.unpack_for(lease, &steps, &mut queue)?;
                }
                _ => self.run_next(&mut queue)?,
            }
        }
        Ok(())
    }

    /// Runs the quick steps at the head of the queue, and leaves the rest to the mover thread.
    pub fn run_quick(&self) {
        let mut queue = self.queue.lock();
        // Another thread in the driver would hold up this one's launches for longer than these take.
        // A failure is for whoever needs the step.
        while !queue.running
            && !queue.stalled
            && queue.steps.front().is_some_and(|step| self.is_quick(step))
            && self.run_next(&mut queue).is_ok()
        {}
        drop(queue);
        self.wake();
    }

    /// Runs steps while the caller `is_idle`. If it no longer is, it must call again later.
    pub fn run_while(&self, is_idle: &dyn Fn() -> bool) {
        let mut queue = self.queue.lock();
        while !(queue.running || queue.stalled || queue.closing)
            && queue.steps.front().is_some_and(|step| !self.waits_for_disk(step))
        {
            if !is_idle() {
                return;
            }
            // A failure is for whoever needs the step.
            let _ = self.run_next(&mut queue);
        }
        drop(queue);
        self.wake();
    }

    pub fn wake(&self) {
        if !self.queue.lock().steps.is_empty() {
            self.work.notify_one();
        }
    }

    /// The body of the mover thread. While idle it calls `chore` now and then, until that says false.
    pub fn serve(&self, mut chore: impl FnMut() -> bool) {
        let mut has_chore = true;
        let mut queue = self.queue.lock();
        while !queue.closing {
            if !queue.steps.is_empty() && !queue.running && !queue.stalled {
                if let Err(error) = self.run_next(&mut queue) {
                    tracing::warn!(%error, "a step failed, and will be tried again when it is needed");
                }
            } else if !has_chore {
                self.work.wait(&mut queue);
            } else if self.work.wait_for(&mut queue, CHORE_PERIOD).timed_out() {
                has_chore = MutexGuard::unlocked(&mut queue, &mut chore);
            }
        }
    }

    /// Whether a kernel of a failed step may be running, with no fence.
    pub fn is_unfenced(&self) -> bool {
        self.queue.lock().unfenced
    }

    /// Makes [`serve`](Self::serve) return, and waits for the step that is running.
    pub fn close(&self) {
        let mut queue = self.queue.lock();
        queue.closing = true;
        self.work.notify_one();
        self.progress.wait_while(&mut queue, |queue| queue.running);
    }

    fn run_next(&self, queue: &mut MutexGuard<'_, Queue>) -> Result<()> {
        let Some(step) = queue.steps.pop_front() else { return Ok(()) };
        queue.hand_frames_over(&step, self.page_bytes);
        let after = queue.fences_before(&step);
        // Gathered now: by the time an unmapping has run, its bytes may have other users.
        let per_frame: Vec<(u32, Fences)> = match &step {
            Step::Unmap { span, backing, .. } => frame_ids(backing)
                .zip(span.split(self.page_bytes))
                .filter_map(|(id, page)| Some((id?, queue.hazards.all(page))))
                .collect(),
            _ => Vec::new(),
        };
        let unfenced = queue.unfenced;
        let outcome = self.as_running(queue, || {
            if unfenced {
                self.backend.synchronize()?;
            }
            self.execute(&step, &after)
        });
        match outcome {
            Ok(fence) => {
                queue.unfenced = false;
                queue.done += 1;
                queue.frames.extend(per_frame);
                queue.note_started(&step, fence, &after);
                Ok(())
            }
            Err(error) => {
                queue.steps.push_front(step);
                Err(error)
            }
        }
    }

    /// Starts the step that has just been taken from the queue, with the queue unlocked.
    fn as_running<T>(
        &self,
        queue: &mut MutexGuard<'_, Queue>,
        start: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        queue.running = true;
        let outcome = MutexGuard::unlocked(queue, start);
        queue.running = false;
        queue.stalled = outcome.is_err();
        self.progress.notify_all();
        self.health.watch(outcome)
    }

    fn packer(&self) -> Result<&dyn Packer> {
        self.backend.packer().ok_or_else(|| Error::invalid("nothing packs"))
    }

    fn prepare_host_pieces(&self, step: &PackStep, after: &mut Fences) -> Result<()> {
        step.host_spans().into_iter().try_for_each(|span| {
            self.memory.disk.wait(span);
            self.memory.stock.bind(span, after)
        })
    }

    fn execute(&self, step: &Step, after: &Fences) -> Result<Option<Fence>> {
        let _span = tracing::trace_span!("step", ?step).entered();
        let mut after = after.clone();
        match *step {
            Step::ReleaseHost(page) => {
                self.memory.disk.release(page);
                self.memory.stock.release(page, &after);
                return Ok(None);
            }
            Step::Disk(ref step) => return self.start_on_disk(step, after).map(|()| None),
            Step::Packing(ref step) => {
                self.prepare_host_pieces(step, &mut after)?;
                return self.packer()?.execute(step, &after);
            }
            Step::Copy { span, to: Location::Host, .. }
            | Step::Zero { span, at: Location::Host } => {
                self.memory.disk.wait(span);
                self.memory.stock.bind(span, &mut after)?;
            }
            Step::Map { span, ref backing, .. } => {
                let pages = span.split(self.page_bytes).zip(backing);
                let mut in_place = pages.filter(|(_, backing)| **backing == Backing::Host);
                in_place.try_for_each(|(page, _)| self.prepare_in_place(page))?;
            }
            _ => {}
        }
        let fence = self.backend.execute(step, &after)?;
        if matches!(step, Step::DestroyFrame(frame) if frame.staged) {
            self.memory.unstage(self.page_bytes);
        }
        Ok(fence)
    }

    fn is_quick(&self, step: &Step) -> bool {
        match *step {
            Step::Disk(ref step) => !matches!(step, DiskStep::Free(_)),
            _ => !self.waits_for_disk(step) && self.backend.is_quick(step),
        }
    }

    fn waits_for_disk(&self, step: &Step) -> bool {
        matches!(*step, Step::Copy { span, to: Location::Host, .. } | Step::Map { span, .. }
            if self.memory.disk.is_busy(span))
    }

    fn start_on_disk(&self, step: &DiskStep, mut after: Fences) -> Result<()> {
        let (transfer, writes) = match step {
            DiskStep::Write(transfer) => (transfer, true),
            DiskStep::Read(transfer) => (transfer, false),
            DiskStep::Free(page) => {
                self.memory.disk.free(*page);
                return Ok(());
            }
        };
        // Where kernels can fault, every earlier step is complete, and a kernel may need later ones.
        if self.backend.capabilities().faults {
            after.clear();
        }
        self.memory.stock.bind(transfer.page, &mut after)?;
        if !writes && transfer.parts == [transfer.page] {
            self.backend.commit(transfer.page);
        }
        let address = self.memory.stock.address(transfer.page);
        let address = address.ok_or_else(|| Error::invalid("the page has no host page"))?;
        // SAFETY: the slot is the page's until `ReleaseHost`. That step, every other that writes to
        // the slot, and every view of it wait for the disk first.
        unsafe { self.memory.disk.start(transfer, writes, address, after.into_vec()) }
    }

    /// A kernel may write the page with no step before it, so its slot's earlier users must end here.
    fn prepare_in_place(&self, page: Span) -> Result<()> {
        self.memory.disk.wait(page);
        let mut earlier_users = Fences::new();
        self.memory.stock.bind(page, &mut earlier_users)?;
        wait_for(&earlier_users)?;
        let users = self.hazards().all(page);
        self.memory.stock.make_mappable(page, &users)
    }

    pub fn fence_of_size(&self, ticket: u64) -> Option<Fence> {
        self.queue.lock().sizes.get(&ticket).cloned()
    }

    pub fn forget_size(&self, ticket: u64) {
        self.queue.lock().sizes.remove(&ticket);
    }

    /// Notes that copies from this region's home can fail.
    pub fn add_file(&self, region: RegionId) {
        self.queue.lock().files.insert(region);
    }

    /// Forgets a whole region, whose steps have ended.
    pub fn forget(&self, whole: Span) {
        let mut queue = self.queue.lock();
        queue.hazards.clear(whole);
        queue.files.remove(&whole.region());
        queue.file_reads.values_mut().for_each(|reads| reads.clear(whole));
    }

    /// The copies of these bytes from their file to the device that may have failed.
    pub fn unchecked_reads(&self, span: Span, device: Device) -> Vec<(Span, Fence)> {
        let queue = self.queue.lock();
        let reads = queue.file_reads.get(&device).into_iter().flat_map(|reads| reads.stored(span));
        reads.filter_map(|(run, fence)| Some((run, fence.clone()?))).collect()
    }

    /// Notes that one of those copies has succeeded. A failure stays on record until a new copy
    /// replaces it, for others who hold the range.
    pub fn confirm_read(&self, run: Span, device: Device, fence: &Fence) {
        let mut queue = self.queue.lock();
        let reads = queue.file_reads.entry(device).or_default();
        reads.update(run, |read| drop(read.take_if(|read| read == fence)));
    }
}

impl Queue {
    /// A heap's page is often used with no copy or zeroing first, so it takes over its frame's last
    /// users. The copy streams are then not held back for a page that they do not fill. So does any
    /// page once pages are unpacked, which is done on another stream.
    fn hand_frames_over(&mut self, step: &Step, page_bytes: u64) {
        let Step::Map { span, ref backing, .. } = *step else { return };
        self.packs |= span.region() == RegionId::SHELVES && !self.steps_wait;
        if self.packs || self.hazards.of_heap(span).is_some() {
            for (id, page) in frame_ids(backing).zip(span.split(page_bytes)) {
                let last_users = id.and_then(|id| self.frames.remove(&id));
                self.hazards.inherit(page, &last_users.unwrap_or_default());
            }
        }
    }

    fn fences_before(&self, step: &Step) -> Fences {
        let last_users = |id| self.frames.get(&id).into_iter().flatten().cloned();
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
            Step::Packing(step) => {
                let mut fences = Fences::new();
                step.spans().into_iter().for_each(|span| self.hazards.add_all(span, &mut fences));
                fences
            }
            Step::Disk(DiskStep::Read(transfer) | DiskStep::Write(transfer)) => {
                self.hazards.all(transfer.page)
            }
            Step::Disk(DiskStep::Free(_))
            | Step::Regrant { .. }
            | Step::Expose { .. }
            | Step::Conceal { .. } => Fences::new(),
        }
    }

    fn note_started(&mut self, step: &Step, fence: Option<Fence>, after: &[Fence]) {
        match *step {
            Step::Map { ref backing, .. } => {
                frame_ids(backing).flatten().for_each(|id| drop(self.frames.remove(&id)));
            }
            Step::Packing(ref step) => {
                let Some(fence) = fence else { return };
                step.spans().into_iter().for_each(|span| self.hazards.stepped(span, &fence, after));
                self.sizes.extend(step.ticket().zip(Some(fence)));
            }
            Step::DestroyFrame(frame) => drop(self.frames.remove(&frame.id)),
            Step::Copy { span, .. } | Step::Zero { span, .. } | Step::Discard { span } => {
                if let Some(fence) = &fence {
                    self.hazards.stepped(span, fence, after);
                }
                if let Step::Copy { to: Location::Device(device), .. } = *step
                    && self.files.contains(&span.region())
                {
                    self.file_reads.entry(device).or_default().set(span, fence);
                }
            }
            _ => {}
        }
    }
}
