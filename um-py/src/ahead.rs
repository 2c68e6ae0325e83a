//! One lease for the weights of several operations in a row.
//!
//! A lease between two of PyTorch's operations finds none of its code in the CPU's caches, and pushes
//! theirs out, so it takes ten times as long as in a loop. While a model hardly uses the link, as when
//! it fits packed, that bounds it. So the weights that have been following a weight are leased with
//! it, in a *run*, which ends with the last of their operations.
//!
//! Any other call of um ends a run first, so nothing can conflict with a weight that is not in use.
//! The locks here are held only with the interpreter's.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;
use um::{Device, Lease, ProcessLock};

use crate::buffer::Buffer;
use crate::exception;
use crate::manager::Home;
use crate::waiting::detached_in_order;

/// A run takes at most this share of the budget.
const RUN_SHARE: u64 = 32;
const MOST_WEIGHTS: usize = 64;
/// The link is looked at after this many operations.
const PERIOD: u32 = 256;
/// Runs begin when less than one has crossed the link in a period, and stop at this many. They keep
/// more frames in flight, which a program that waits for the link would pay for.
const BUSY_RUNS: u64 = 3;

/// The manager of the last operation, unless um has been called in another way since.
static LATEST: ProcessLock<Weak<Home>> = ProcessLock::new();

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
pub(crate) struct Held(Arc<Vec<Lease<'static, u8>>>);

impl Held {
    fn open(py: Python<'_>, weights: &[Arc<Weight>], stream: u64) -> PyResult<Self> {
        let (home, device) = (weights[0].home(), weights[0].device);
        let requests = Vec::from_iter(weights.iter().map(|w| w.bytes.get().bytes().request(..)));
        let lease = || home.manager.lease(requests, &home.stream(device, stream, true)?);
        detached_in_order(py, lease).map(|leases| Self(Arc::new(leases)))
    }

    pub fn release(self, py: Python<'_>) -> PyResult<()> {
        let Some(leases) = Arc::into_inner(self.0) else { return Ok(()) };
        py.detach(|| leases.into_iter().try_for_each(Lease::release)).map_err(exception)
    }
}

/// What is known of the order of one manager's operations.
#[derive(Default)]
pub(crate) struct Ahead {
    last: Weak<Weight>,
    /// The open run's stream, and its weights that have not been used.
    run: Option<(Held, u64, VecDeque<Weak<Weight>>)>,
    operations: u32,
    /// The bytes that had gone to the device a period ago.
    moved: u64,
    /// The most that a run may take, or 0.
    run_bytes: u64,
}

impl Ahead {
    /// A share in the open run, if that has this weight next.
    fn continued_by(&mut self, weight: &Arc<Weight>, stream: u64) -> Option<Held> {
        let (held, _, coming) = self.run.as_mut().filter(|(_, on, _)| *on == stream)?;
        coming.front().filter(|next| next.as_ptr() == Arc::as_ptr(weight))?;
        coming.pop_front();
        if coming.is_empty() { self.run.take().map(|(held, ..)| held) } else { Some(held.clone()) }
    }
}

/// Ends the open run, and the order that the next operation would have continued.
pub(crate) fn interrupt(py: Python<'_>) {
    let latest = std::mem::take(&mut *LATEST.write()).upgrade();
    if let Some(home) = latest {
        let mut ahead = home.ahead.lock();
        ahead.last = Weak::new();
        let run = ahead.run.take();
        drop(ahead);
        py.detach(|| drop((run, home)));
    }
}

/// Leases the weights of one operation, which are of one manager and device.
pub(crate) fn lease(py: Python<'_>, weights: &[Arc<Weight>], stream: u64) -> PyResult<Held> {
    let [weight] = weights else {
        interrupt(py);
        return Held::open(py, weights, stream);
    };
    let home = weight.home();
    if LATEST.read().as_ptr() != Arc::as_ptr(home) {
        interrupt(py);
        *LATEST.write() = Arc::downgrade(home);
    }
    let mut ahead = home.ahead.lock();
    let last = std::mem::replace(&mut ahead.last, Arc::downgrade(weight));
    ahead.operations = ahead.operations.saturating_add(1);
    let continued = ahead.continued_by(weight, stream);
    let broken = if continued.is_none() { ahead.run.take() } else { None };
    let is_due = ahead.operations >= PERIOD;
    drop(ahead);
    last.upgrade().inspect(|last| last.note_next(weight));
    if let Some(held) = continued {
        return Ok(held);
    }
    broken.map_or(Ok(()), |(held, ..)| held.release(py))?;
    if is_due {
        look_at_link(py, weight)?;
    }
    begin_run(py, weight, stream)
}

fn look_at_link(py: Python<'_>, weight: &Weight) -> PyResult<()> {
    let manager = &weight.home().manager;
    let read = || Ok((manager.stats().bytes_to_device, manager.budget(Device(weight.device))?));
    let (moved, budget) = detached_in_order(py, read)?;
    let (mut ahead, most) = (weight.home().ahead.lock(), budget / RUN_SHARE);
    let bar = if ahead.run_bytes > 0 { BUSY_RUNS * most } else { most };
    ahead.run_bytes = if moved.saturating_sub(ahead.moved) < bar { most } else { 0 };
    (ahead.moved, ahead.operations) = (moved, 0);
    Ok(())
}

fn begin_run(py: Python<'_>, first: &Arc<Weight>, stream: u64) -> PyResult<Held> {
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
    let held = match Held::open(py, &run, stream) {
        // The fault may lie with a weight that is not needed yet.
        Err(error)
            if run.len() > 1 && error.is_instance_of::<pyo3::exceptions::PyException>(py) =>
        {
            return Held::open(py, &run[..1], stream);
        }
        held => held?,
    };
    // Another thread may have called um meanwhile, and nothing would then end the run.
    if run.len() > 1 && LATEST.read().as_ptr() == Arc::as_ptr(home) {
        let coming = run[1..].iter().map(Arc::downgrade).collect();
        let other = home.ahead.lock().run.replace((held.clone(), stream, coming));
        other.map_or(Ok(()), |(other, ..)| other.release(py))?;
    }
    Ok(held)
}
