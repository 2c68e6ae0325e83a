//! One lease for the weights of several operations in a row.
//!
//! A lease between two of PyTorch's operations finds none of its code in the CPU's caches, and pushes
//! theirs out, so it takes ten times as long as in a loop. While a model hardly uses the link, as when
//! it fits packed, that bounds it. So the weights that have been following a weight are leased with
//! it, in a *run*, which ends with the last of their operations.
//!
//! Any other call of um ends a run first, so nothing can conflict with a weight that is not in use.
//! Runs are only for the default stream, which is never destroyed or captured, and for one thread at a
//! time. The locks here are held only with the interpreter's.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use um::{Device, Lease, Process, ProcessLock, Stats};

use crate::buffer::Buffer;
use crate::exception;
use crate::manager::Home;
use crate::waiting::detached_in_order;

/// A run takes this share of the budget. Once pages are packed, it takes the room that packing more
/// of them makes, up to the other share.
const USUAL_RUN_SHARE: u64 = 32;
const MOST_RUN_SHARE: u64 = 12;
const MOST_WEIGHTS: usize = 64;
/// The link is looked at after this many operations.
const PERIOD: u32 = 256;
/// Runs begin when less than a usual one has crossed the link in a period, and stop at this many. They
/// keep more frames in flight, which a program that waits for the link would pay for.
const BUSY_RUNS: u64 = 3;
/// Runs that have lasted this many periods were not too long.
const PROOF: u32 = 16;
const DEFAULT_STREAM: u64 = 0;
/// How long a call waits for another thread's operation to end its run. That thread may need a lock
/// of PyTorch's that this one holds.
const PATIENCE: Duration = Duration::from_secs(2);

/// Who makes runs now: the last to have run an operation.
#[derive(Default)]
struct Runner {
    /// Its manager, unless um has been called in another way since.
    home: Weak<Home>,
    /// Its process and thread.
    caller: Option<(Process, ThreadId)>,
    /// Lives as long as its last run is opening or open.
    run: Weak<()>,
}

static RUNNER: ProcessLock<Runner> = ProcessLock::new();

fn caller() -> (Process, ThreadId) {
    (Process::current(), thread::current().id())
}

pub(crate) struct Weight {
    pub bytes: Py<Buffer>,
    pub device: usize,
    /// The weight that followed it last, and whether that one did so the time before too.
    next: Mutex<(Weak<Weight>, bool)>,
}

impl Weight {
    pub fn new(bytes: Py<Buffer>, device: usize) -> Arc<Self> {
        Arc::new(Self { bytes, device, next: Mutex::default() })
    }

    pub fn home(&self) -> &Arc<Home> {
        self.bytes.get().home()
    }

    fn note_next(&self, weight: &Arc<Self>) {
        let (next, again) = &mut *self.next.lock();
        *again = next.as_ptr() == Arc::as_ptr(weight);
        if !*again {
            *next = Arc::downgrade(weight);
        }
    }

    fn usual_next(&self) -> Option<Arc<Self>> {
        let (next, again) = &*self.next.lock();
        next.upgrade().filter(|next| *again && next.device == self.device)
    }
}

/// Leases that end when the last operation that has a share in them does.
#[derive(Clone)]
pub(crate) struct Held(Arc<Open>);

struct Open {
    leases: Vec<Lease<'static, u8>>,
    /// See [`Runner::run`].
    life: Option<Arc<()>>,
}

impl Held {
    fn open(
        py: Python<'_>,
        weights: &[Arc<Weight>],
        stream: u64,
        life: Option<Arc<()>>,
    ) -> PyResult<Self> {
        let (home, device) = (weights[0].home(), weights[0].device);
        let requests = Vec::from_iter(weights.iter().map(|w| w.bytes.get().bytes().request(..)));
        let lease = || home.manager.lease(requests, &home.stream(device, stream, true)?);
        detached_in_order(py, lease).map(|leases| Self(Arc::new(Open { leases, life })))
    }

    pub fn release(self, py: Python<'_>) -> PyResult<()> {
        let Some(Open { leases, life: _life }) = Arc::into_inner(self.0) else { return Ok(()) };
        py.detach(|| leases.into_iter().try_for_each(Lease::release)).map_err(exception)
    }
}

/// What is known of the order of one manager's operations.
#[derive(Default)]
pub(crate) struct Ahead {
    last: Weak<Weight>,
    /// The open run, and its weights that have not been used.
    run: Option<(Held, VecDeque<Weak<Weight>>)>,
    operations: u32,
    /// The bytes that had gone to the device a period ago.
    moved: u64,
    /// The most that a run may take, or 0.
    run_bytes: u64,
    /// The periods since runs began.
    periods: u32,
    /// How often in a row they have stopped soon, which halves the next ones each time.
    stops: u32,
}

impl Ahead {
    /// A share in the open run, if that has this weight next.
    fn continued_by(&mut self, weight: &Arc<Weight>) -> Option<Held> {
        let (held, coming) = self.run.as_mut()?;
        coming.front().filter(|next| next.as_ptr() == Arc::as_ptr(weight))?;
        coming.pop_front();
        if coming.is_empty() { self.run.take().map(|(held, _)| held) } else { Some(held.clone()) }
    }
}

/// Ends the open run, and the order that the next operation would have continued.
pub(crate) fn interrupt(py: Python<'_>) {
    if RUNNER.read().caller.is_some() {
        hand_over(py, Weak::new());
    }
}

/// The same, for this thread to go on with operations on `next`, if that is a manager.
fn hand_over(py: Python<'_>, next: Weak<Home>) {
    let (mut runner, (process, thread)) = (RUNNER.write(), caller());
    let (home, run) = (std::mem::replace(&mut runner.home, next).upgrade(), runner.run.clone());
    let is_another = runner.caller.is_some_and(|known| known.0 == process && known.1 != thread);
    if runner.home.strong_count() > 0 {
        runner.caller = Some((process, thread));
    }
    drop(runner);
    if let Some(home) = home {
        let mut ahead = home.ahead.lock();
        ahead.last = Weak::new();
        if is_another {
            (ahead.operations, ahead.run_bytes) = (0, 0);
        }
        let open = ahead.run.take();
        drop(ahead);
        py.detach(|| drop((open, home)));
    }
    let started = Instant::now();
    while is_another && run.strong_count() > 0 && started.elapsed() < PATIENCE {
        py.detach(|| thread::sleep(Duration::from_micros(100)));
    }
}

fn is_runner(home: &Arc<Home>) -> bool {
    let runner = RUNNER.read();
    runner.home.as_ptr() == Arc::as_ptr(home) && runner.caller == Some(caller())
}

/// Leases the weights of one operation, which are of one manager and device.
pub(crate) fn lease(py: Python<'_>, weights: &[Arc<Weight>], stream: u64) -> PyResult<Held> {
    let ([weight], DEFAULT_STREAM) = (weights, stream) else {
        interrupt(py);
        return Held::open(py, weights, stream, None);
    };
    let home = weight.home();
    if !is_runner(home) {
        hand_over(py, Arc::downgrade(home));
    }
    let mut ahead = home.ahead.lock();
    let last = std::mem::replace(&mut ahead.last, Arc::downgrade(weight));
    ahead.operations = ahead.operations.saturating_add(1);
    let continued = ahead.continued_by(weight);
    let broken = if continued.is_none() { ahead.run.take() } else { None };
    let is_due = ahead.operations >= PERIOD;
    drop(ahead);
    last.upgrade().inspect(|last| last.note_next(weight));
    if let Some(held) = continued {
        return Ok(held);
    }
    broken.map_or(Ok(()), |(held, _)| held.release(py))?;
    if is_due {
        look_at_link(py, weight)?;
    }
    begin_run(py, weight)
}

fn look_at_link(py: Python<'_>, weight: &Weight) -> PyResult<()> {
    let manager = &weight.home().manager;
    let read = || Ok((manager.stats(), manager.budget(Device(weight.device))?));
    let (stats, budget) = detached_in_order(py, read)?;
    let (mut ahead, usual) = (weight.home().ahead.lock(), budget / USUAL_RUN_SHARE);
    let moved = stats.bytes_to_device.saturating_sub(ahead.moved);
    ahead.periods = ahead.periods.saturating_add(1);
    if ahead.run_bytes == 0 && moved < usual {
        let room = room_by_packing(&stats, budget).unwrap_or(usual).min(budget / MOST_RUN_SHARE);
        (ahead.run_bytes, ahead.periods) = (room.unbounded_shr(ahead.stops).max(1), 0);
    } else if ahead.run_bytes > 0 && moved >= BUSY_RUNS * usual {
        let stops = if ahead.periods < PROOF { ahead.stops.saturating_add(1) } else { 0 };
        (ahead.run_bytes, ahead.stops) = (0, stops);
    }
    (ahead.moved, ahead.operations) = (stats.bytes_to_device, 0);
    Ok(())
}

/// Three quarters of what the plain pages would leave, if they were packed as well as the others.
fn room_by_packing(stats: &Stats, budget: u64) -> Option<u64> {
    let (plain, saved) = (stats.resident_bytes, stats.bytes_saved_on_device);
    let packed = budget.saturating_sub(plain) + saved;
    (saved > 0).then(|| (0.75 * plain as f64 * saved as f64 / packed as f64) as u64)
}

fn begin_run(py: Python<'_>, first: &Arc<Weight>) -> PyResult<Held> {
    let (home, mut run) = (first.home(), vec![first.clone()]);
    let size = |weight: &Weight| weight.bytes.get().bytes().len().max(1) as u64;
    let mut room = home.ahead.lock().run_bytes.saturating_sub(size(first));
    while let Some(next) = run[run.len() - 1].usual_next()
        && size(&next) <= room
        && run.len() < MOST_WEIGHTS
        && !run.iter().any(|known| Arc::ptr_eq(known, &next))
    {
        room -= size(&next);
        run.push(next);
    }
    let alone = || Held::open(py, &run[..1], DEFAULT_STREAM, None);
    // Another thread may have called um meanwhile, and nothing would then end the run.
    if run.len() == 1 || !is_runner(home) {
        return alone();
    }
    let life = Arc::new(());
    RUNNER.write().run = Arc::downgrade(&life);
    let held = match Held::open(py, &run, DEFAULT_STREAM, Some(life)) {
        // The fault may lie with a weight that is not needed yet.
        Err(error) if error.is_instance_of::<PyException>(py) => return alone(),
        held => held?,
    };
    if is_runner(home) {
        let coming = run[1..].iter().map(Arc::downgrade).collect();
        let other = home.ahead.lock().run.replace((held.clone(), coming));
        other.map_or(Ok(()), |(other, _)| other.release(py))?;
    }
    Ok(held)
}
