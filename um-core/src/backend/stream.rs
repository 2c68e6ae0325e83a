//! Streams and fences: how back ends order work that runs apart from the caller.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::{Gather, Span};
use crate::{Access, Device, Error, ErrorKind, Result};

/// A back end's stream.
///
/// # Safety
///
/// A fence from [`record`](Self::record) must not pass before the work queued so far has ended,
/// and work queued after [`wait`](Self::wait) must not start before that fence has passed.
pub unsafe trait Queue: Any + Send + Sync {
    /// The device that it runs on.
    fn device(&self) -> Device;

    /// The driver's handle, or 0 where there is none.
    fn handle(&self) -> u64;

    /// Names the order of its work, as [`Signal::lane`] does.
    fn lane(&self) -> u64;

    /// Called before a user's lease on it opens, and may refuse the lease.
    fn admit(&self, _ranges: &[(Span, Access)]) -> Result<()> {
        Ok(())
    }

    /// Called once for each lease that was admitted, when it ends or has failed. After an error no
    /// fence can be recorded, and the lease stays open until the device is next idle.
    fn dismiss(&self, _ranges: &[(Span, Access)]) -> Result<()> {
        Ok(())
    }

    /// Marks the work queued so far. It is called under the manager's lock and must not wait.
    fn record(&self) -> Result<Fence>;

    /// Makes later work wait for `fence`.
    fn wait(&self, fence: &Fence) -> Result<()>;

    /// Makes later work wait for the fences of a lease's pages. Returns how long that will hold the
    /// stream up, where it may and the back end can tell.
    fn wait_for_pages(&self, fences: &[Fence]) -> Result<Option<Box<dyn Stall>>> {
        fences.iter().try_for_each(|fence| self.wait(fence)).map(|()| None)
    }

    /// Waits for the work queued so far.
    fn synchronize(&self) -> Result<()>;

    /// Queues copies between window addresses.
    ///
    /// # Safety
    ///
    /// Every byte must be under a lease on this stream, a write lease if it is a destination, and
    /// no destination may overlap a source.
    unsafe fn copy(&self, blocks: &[Block]) -> Result<()>;

    /// Queues a gather. Its slices can be reused when it returns.
    ///
    /// # Safety
    ///
    /// The picked rows of the table must be under a lease on this stream, and the scratch under a
    /// write lease. The destination must be apart from both, and for this stream's use alone.
    unsafe fn gather(&self, _gather: &Gather) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this back end cannot gather"))
    }
}

/// A stretch of time in which a stream does nothing but wait.
pub trait Stall: Send {
    /// How long it was, once it has ended.
    fn length(&self) -> Option<Duration>;
}

/// Rows of bytes to copy between two window addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The first byte of the destination.
    pub to: u64,
    /// The distance between the destination's rows.
    pub to_pitch: u64,
    /// The first byte of the source.
    pub from: u64,
    /// The distance between the source's rows.
    pub from_pitch: u64,
    /// The length of a row; above 0.
    pub width: u64,
    /// How many rows there are; above 0.
    pub rows: u64,
}

/// A queue of work on one device. Clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<dyn Queue>);

impl Stream {
    #[doc(hidden)]
    pub fn from_queue(queue: Arc<dyn Queue>) -> Self {
        Self(queue)
    }

    #[doc(hidden)]
    pub fn queue(&self) -> &dyn Queue {
        &*self.0
    }

    #[doc(hidden)]
    pub fn downcast<Q: Queue>(&self) -> Option<&Q> {
        (self.queue() as &dyn Any).downcast_ref()
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// The `CUstream` on the CUDA back ends; 0 on the simulator.
    pub fn handle(&self) -> u64 {
        self.0.handle()
    }

    /// Waits for the work queued so far, and reports a kernel that failed.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Makes later work on this stream wait for the work queued on `other` so far.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        self.0.wait(&other.0.record()?)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({}, lane {})", self.device(), self.0.lane())
    }
}

/// A back end's fence: a point in a stream's work.
pub trait Signal: Any + Send + Sync {
    /// Fences of one lane pass in the order they were made, and work of that lane needs no wait
    /// for them. [`Fence::new_lane`] gives unused numbers; those below 2^63 are the driver's.
    fn lane(&self) -> u64;

    /// Blocks until it has passed.
    fn wait(&self) -> Result<()>;

    /// Whether it has passed. Used only to forget old fences, never to decide anything.
    fn has_passed(&self) -> bool;

    /// For a copy from a file: blocks until the file has been read, and gives the error if that
    /// failed. A failed fence still passes.
    fn failure(&self) -> Option<Error> {
        None
    }
}

/// A shared [`Signal`]. Fences are equal when they are clones of each other.
#[derive(Clone)]
pub struct Fence(Arc<dyn Signal>);

impl Fence {
    /// Wraps a signal.
    pub fn new(signal: Arc<dyn Signal>) -> Self {
        Self(signal)
    }

    /// A fence that has passed, for a copy that could not read its file. The fences that the copy
    /// came after must have passed too.
    pub fn failed(error: Error) -> Self {
        Self(Arc::new(Failed { lane: Self::new_lane(), error }))
    }

    /// A lane that nothing else has.
    pub fn new_lane() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 63);
        NEXT.fetch_add(1, Relaxed)
    }

    /// Whether it is of one of the back end's own lanes, and not of a driver's stream.
    pub fn is_of_step(&self) -> bool {
        self.lane() >= 1 << 63
    }

    /// The signal, if it has this type.
    pub fn downcast<S: Signal>(&self) -> Option<&S> {
        (&*self.0 as &dyn Any).downcast_ref()
    }
}

impl Deref for Fence {
    type Target = dyn Signal;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl PartialEq for Fence {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

struct Failed {
    lane: u64,
    error: Error,
}

impl Signal for Failed {
    fn lane(&self) -> u64 {
        self.lane
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn has_passed(&self) -> bool {
        true
    }

    fn failure(&self) -> Option<Error> {
        Some(self.error.clone())
    }
}
