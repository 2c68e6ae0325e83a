//! A bounded ring of pinned memory, through which threads move files that are not registered.
//!
//! A copy is cut into pieces. Each worker reads a piece into one of its own slots and queues the
//! copy from there, so reading, copying and remapping all overlap.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use cudarc::driver::sys::CU_MEMHOSTALLOC_PORTABLE;
use parking_lot::{Condvar, Mutex};
use um_core::backend::{Fence, FileRange, Quota, Signal};
use um_core::{Error, ErrorKind, Result, format_size};

use crate::context::Context;
use crate::driver::{cu, on_host, twice};
use crate::stream::{Event, Lane};

/// A worker's slots must fit in its core's cache, or reading slows by a third; smaller copies than
/// this slow the link.
const SLOT_BYTES: u64 = 1 << 20;
const LEAST_SLOT_BYTES: u64 = 4 << 10;
/// Reading the page cache takes about this many threads to keep up with PCIe 5.
const MAX_WORKERS: usize = 14;
const SLOTS_PER_WORKER: u64 = 2;

/// Pinned host memory, charged to the limit.
pub(crate) struct Pinned {
    pub address: u64,
    pub bytes: u64,
    context: Arc<Context>,
    quota: Arc<Quota>,
}

impl Pinned {
    /// Allocates `wanted` bytes, or half of what the limit leaves if that is less.
    pub fn up_to(wanted: u64, context: &Arc<Context>, quota: &Arc<Quota>) -> Result<Self> {
        let most = wanted.min((quota.limit() - quota.used()) / 2);
        // The host limit may leave less.
        let sizes = std::iter::successors(Some(most), |bytes| Some(bytes / 2));
        let sizes = sizes.map(|bytes| bytes / LEAST_SLOT_BYTES * LEAST_SLOT_BYTES);
        let Some(bytes) = sizes.take_while(|bytes| *bytes > 0).find(|bytes| quota.take(*bytes))
        else {
            return Err(Error::new(
                ErrorKind::OutOfHostMemory,
                format!(
                    "the pinned limit of {} or the host limit leaves no room to stage copies; raise it",
                    format_size(quota.limit())
                ),
            ));
        };
        let mut address = null_mut();
        // SAFETY: the pointer is to a local.
        let allocate = |_current| unsafe {
            cu!(cuMemHostAlloc(&mut address, bytes as usize, CU_MEMHOSTALLOC_PORTABLE))
        };
        context
            .enter()
            .and_then(allocate)
            .map_err(on_host)
            .inspect_err(|_| quota.give_back(bytes))?;
        Ok(Self { address: address as u64, bytes, context: context.clone(), quota: quota.clone() })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the memory is ours, and its owner has waited for the copies that use it.
        let _ = twice(|| unsafe { cu!(cuMemFreeHost(self.address as _)) });
        self.quota.give_back(self.bytes);
    }
}

/// The fence of a copy through the ring. It has an event only once every piece is queued.
pub(crate) struct Filling {
    lane: Arc<Lane>,
    id: u64,
    state: Mutex<Progress>,
    queued: Condvar,
}

struct Progress {
    pieces_left: u64,
    event: Option<Event>,
    failure: Option<Error>,
}

impl Filling {
    /// Waits until the copy is queued, and passes on its event.
    pub fn with_event(&self, call: impl FnOnce(&Event) -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        self.queued.wait_while(&mut state, |state| state.pieces_left > 0);
        state.event.as_ref().map_or_else(|| self.lane.synchronize(), call)
    }

    fn piece_done(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        state.failure = state.failure.take().or(outcome.err());
        state.pieces_left -= 1;
        if state.pieces_left == 0 {
            let Lane { context, id, .. } = &*self.lane;
            state.event = context
                .enter()
                .and_then(|_current| Event::record(context, self.lane.raw(), *id))
                .ok();
            self.queued.notify_all();
        }
    }
}

impl Signal for Filling {
    /// Its own, because the copy is not yet in its stream's order when the fence is made.
    fn lane(&self) -> u64 {
        self.id
    }

    fn wait(&self) -> Result<()> {
        self.with_event(Event::wait)
    }

    fn has_passed(&self) -> bool {
        self.state
            .try_lock()
            .is_some_and(|state| state.event.as_ref().is_some_and(Event::has_passed))
    }

    fn failure(&self) -> Option<Error> {
        let mut state = self.state.lock();
        self.queued.wait_while(&mut state, |state| state.pieces_left > 0);
        state.failure.clone()
    }
}

struct Piece {
    file: Arc<FileRange>,
    offset: u64,
    to: u64,
    bytes: u64,
    filling: Arc<Filling>,
}

#[derive(Default)]
struct Backlog {
    /// `None` once the ring is closing.
    pieces: Mutex<Option<VecDeque<Piece>>>,
    added: Condvar,
}

pub(crate) struct Ring {
    backlog: Arc<Backlog>,
    slot_bytes: u64,
    workers: Vec<JoinHandle<()>>,
    _memory: Pinned,
}

impl Ring {
    pub fn new(context: &Arc<Context>, quota: &Arc<Quota>) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers = cores.saturating_sub(2).clamp(2, MAX_WORKERS) as u64;
        let memory = Pinned::up_to(workers * SLOTS_PER_WORKER * SLOT_BYTES, context, quota)?;
        let slot_bytes = SLOT_BYTES.min(memory.bytes / 4).max(LEAST_SLOT_BYTES);
        let slots = memory.bytes / slot_bytes;
        let (base, workers) = (memory.address, workers.min(slots));

        let backlog =
            Arc::new(Backlog { pieces: Mutex::new(Some(VecDeque::new())), ..Default::default() });
        let mut ring = Self { backlog, slot_bytes, workers: Vec::new(), _memory: memory };
        for worker in 0..workers {
            let own = (worker..slots).step_by(workers as usize);
            let slots = own
                .map(|slot| Slot { address: base + slot * slot_bytes, last_use: None })
                .collect();
            let backlog = ring.backlog.clone();
            let spawned = thread::Builder::new()
                .name("um-reader".into())
                .spawn(move || work(&backlog, slots));
            let refused =
                |cause| Error::with_source(ErrorKind::Driver, "cannot start a thread", cause);
            ring.workers.push(spawned.map_err(refused)?);
        }
        Ok(ring)
    }

    /// Starts copying `bytes` (above 0) at `offset` of a file to the device address `to`.
    ///
    /// # Safety
    ///
    /// The destination must stay mapped until the fence has passed.
    pub unsafe fn copy(
        &self,
        file: &Arc<FileRange>,
        offset: u64,
        to: u64,
        bytes: u64,
        lane: &Arc<Lane>,
    ) -> Fence {
        let pieces_left = bytes.div_ceil(self.slot_bytes);
        let filling = Arc::new(Filling {
            lane: lane.clone(),
            id: Fence::new_lane(),
            state: Mutex::new(Progress { pieces_left, event: None, failure: None }),
            queued: Condvar::new(),
        });
        if let Some(pieces) = &mut *self.backlog.pieces.lock() {
            pieces.extend((0..bytes).step_by(self.slot_bytes as usize).map(|at| Piece {
                file: file.clone(),
                offset: offset + at,
                to: to + at,
                bytes: self.slot_bytes.min(bytes - at),
                filling: filling.clone(),
            }));
        }
        self.backlog.added.notify_all();
        Fence::new(filling)
    }
}

/// Every copy has ended by now: each holds its region, and each region holds the ring.
impl Drop for Ring {
    fn drop(&mut self) {
        *self.backlog.pieces.lock() = None;
        self.backlog.added.notify_all();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

struct Slot {
    address: u64,
    /// The stream of the last copy from it, and the event after that copy if one could be recorded.
    last_use: Option<(Arc<Lane>, Option<Event>)>,
}

fn work(backlog: &Backlog, mut slots: VecDeque<Slot>) {
    loop {
        let mut pieces = backlog.pieces.lock();
        backlog
            .added
            .wait_while(&mut pieces, |pieces| pieces.as_ref().is_some_and(VecDeque::is_empty));
        let Some(piece) = pieces.as_mut().and_then(VecDeque::pop_front) else { return };
        drop(pieces);
        slots.rotate_left(1);
        piece.filling.piece_done(send(&piece, &mut slots[0]));
    }
}

fn send(piece: &Piece, slot: &mut Slot) -> Result<()> {
    match &slot.last_use {
        Some((_, Some(event))) => event.wait()?,
        Some((lane, None)) => lane.synchronize()?,
        None => {}
    }
    // SAFETY: the slot is this worker's alone, is at least a piece long, and no copy reads it now.
    let staging =
        unsafe { std::slice::from_raw_parts_mut(slot.address as *mut u8, piece.bytes as usize) };
    piece.file.read(piece.offset, staging)?;
    let lane = &piece.filling.lane;
    let _current = lane.context.enter()?;
    // SAFETY: the source is the slot, and `Ring::copy`'s caller keeps the destination mapped.
    unsafe { cu!(cuMemcpyAsync(piece.to, slot.address, piece.bytes as usize, lane.raw())) }?;
    slot.last_use = Some((lane.clone(), Event::record(&lane.context, lane.raw(), lane.id).ok()));
    Ok(())
}
