//! Streams: threads that run kernels in order.
//!
//! A stream's thread finishes its queue even if the stream is dropped, and survives any panic, so
//! every fence passes. An *immediate* stream has no thread: its work is what the caller does.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use um_core::backend::{Block, Fence, Gather, Queue, Signal, Span};
use um_core::{Access, Device, Error, ErrorKind, Location, Result};

use crate::backend::Machine;
use crate::progress::{Lane, OWN_LANE, OWN_PROGRESS};
use crate::signal::{ROLE, Role};

type Job = Box<dyn FnOnce() + Send>;

/// As much as a program's main thread usually has.
const STACK_BYTES: usize = 8 << 20;

pub(crate) struct SimStream {
    device: Device,
    pub(crate) lane: Arc<Lane>,
    machine: Weak<Machine>,
    synchronous: bool,
    /// Locked so that jobs are counted in the order they are queued.
    jobs: Option<Mutex<Sender<Job>>>,
}

impl SimStream {
    pub(crate) fn immediate(machine: &Arc<Machine>, device: Device) -> Self {
        let (lane, synchronous) = (machine.new_lane(), machine.synchronous);
        Self { device, lane, machine: Arc::downgrade(machine), synchronous, jobs: None }
    }

    pub(crate) fn spawn(machine: &Arc<Machine>, device: Device) -> Result<Self> {
        let stream = Self::immediate(machine, device);
        let (sender, jobs) = channel::<Job>();
        let lane = stream.lane.clone();
        let run = move || {
            OWN_LANE.set(lane.id);
            OWN_PROGRESS.set(Arc::as_ptr(&lane.progress));
            for job in jobs {
                job();
                lane.finish();
            }
        };
        let thread = std::thread::Builder::new().name("um-sim stream".into());
        thread.stack_size(STACK_BYTES).spawn(run).map_err(|cause| {
            Error::with_source(ErrorKind::OutOfHostMemory, "cannot start a stream's thread", cause)
        })?;
        Ok(Self { jobs: Some(Mutex::new(sender)), ..stream })
    }

    /// Runs `kernel` as this stream's device, after the work queued so far.
    pub(crate) fn launch(&self, kernel: impl FnOnce() + Send + 'static) -> Result<()> {
        let (machine, device, lane) = (self.machine.clone(), self.device, self.lane.clone());
        self.submit(Box::new(move || {
            let _running = machine.upgrade().map(|machine| Running::begin(machine, device));
            if let Err(panic) = catch_unwind(AssertUnwindSafe(kernel)) {
                let message = format!("a kernel on {device} panicked: {}", describe(panic));
                lane.failure.lock().get_or_insert(Error::new(ErrorKind::Kernel, message));
            }
        }))?;
        if self.synchronous { self.synchronize() } else { Ok(()) }
    }

    fn submit(&self, job: Job) -> Result<()> {
        self.lane.process.check()?;
        let Some(jobs) = &self.jobs else {
            job();
            return Ok(());
        };
        let jobs = jobs.lock();
        self.lane.begin();
        jobs.send(job).map_err(|_| Error::new(ErrorKind::DeviceLost, "a stream's thread has ended"))
    }
}

/// The text of a panic.
pub(crate) fn describe(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<&str>().map(|text| (*text).to_owned());
    text.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_else(|| {
        // Dropping an unknown payload could panic again.
        std::mem::forget(panic);
        "no message".into()
    })
}

/// Makes this thread a device until it is dropped.
struct Running {
    machine: Arc<Machine>,
    before: Role,
}

impl Running {
    fn begin(machine: Arc<Machine>, device: Device) -> Self {
        let before = ROLE.replace(Role::Kernel(machine.layout.mailbox, device));
        machine.kernels.fetch_add(1, SeqCst);
        match machine.keys {
            Some(keys) => keys.assume(device.into()),
            None => machine.turn_to(device.into()),
        }
        Self { machine, before }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        ROLE.set(self.before);
        self.machine.kernels.fetch_sub(1, SeqCst);
        match self.machine.keys {
            Some(keys) => keys.assume(Location::Host),
            None if OWN_LANE.get() == 0 => self.machine.turn_to_host(),
            None => {}
        }
    }
}

// SAFETY: one thread runs the jobs in order and counts each when it has ended, and a wait is a job.
// An immediate stream's jobs have ended when `submit` returns.
unsafe impl Queue for SimStream {
    fn device(&self) -> Device {
        self.device
    }

    fn handle(&self) -> u64 {
        0
    }

    fn lane(&self) -> u64 {
        self.lane.id
    }

    fn admit(&self, ranges: &[(Span, Access)]) -> Result<()> {
        let Some(machine) = self.machine.upgrade() else { return Ok(()) };
        let leased = machine.leased(self.device, ranges);
        machine.access.lock().hold(&leased)
    }

    fn dismiss(&self, ranges: &[(Span, Access)]) -> Result<()> {
        if let Some(machine) = self.machine.upgrade() {
            let leased = machine.leased(self.device, ranges);
            machine.access.lock().let_go(&leased);
        }
        Ok(())
    }

    fn record(&self) -> Result<Fence> {
        self.lane.process.check()?;
        Ok(Fence::new(Arc::new(self.lane.end())))
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        if fence.lane() == self.lane.id || fence.has_passed() {
            return Ok(());
        }
        if self.jobs.is_none() {
            return fence.wait();
        }
        let (fence, lane) = (fence.clone(), self.lane.clone());
        self.submit(Box::new(move || {
            if let Err(error) = fence.wait() {
                lane.failure.lock().get_or_insert(error);
            }
        }))
    }

    fn synchronize(&self) -> Result<()> {
        self.lane.process.check()?;
        self.lane.end().wait()?;
        if let Some(machine) = self.machine.upgrade() {
            machine.turn_to_host();
        }
        self.lane.failure.lock().take().map_or(Ok(()), Err)
    }

    unsafe fn gather(&self, gather: &Gather) -> Result<()> {
        let Gather { table, row_bytes, to, .. } = *gather;
        let (picks, carried) = (gather.picks.to_vec(), gather.carried.to_vec());
        self.launch(move || {
            for (pick, to) in picks.into_iter().zip((to..).step_by(row_bytes as usize)) {
                let (rows, row) = match pick.checked_sub(Gather::CARRIED) {
                    Some(row) => (carried.as_ptr(), row),
                    None => (table as *const u8, pick),
                };
                let bytes = row_bytes as usize;
                // SAFETY: the row is ours or leased on this stream, and the caller vouches for `to`.
                unsafe { rows.wrapping_add(row * bytes).copy_to_nonoverlapping(to as _, bytes) };
            }
        })
    }

    unsafe fn copy(&self, blocks: &[Block]) -> Result<()> {
        let blocks = blocks.to_vec();
        self.launch(move || {
            for Block { to, to_pitch, from, from_pitch, width, rows } in blocks {
                for row in 0..rows {
                    let (to, from) = (to + row * to_pitch, from + row * from_pitch);
                    // SAFETY: the caller has leased both rows on this stream, and they are apart.
                    unsafe {
                        std::ptr::copy_nonoverlapping(
                            from as *const u8,
                            to as *mut u8,
                            width as usize,
                        )
                    };
                }
            }
        })
    }
}
