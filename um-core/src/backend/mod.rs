//! What a back end provides: memory, copies and fences, with no decisions of its own.
//!
//! This interface joins the um crates to each other. The `um` crate does not export it, and it may
//! change in any release.
//!
//! Buffers live in *regions*. A region has up to three kinds of address:
//!
//! - a *window* for each device, where frames and in-place host pages are mapped for kernels;
//! - a *host address*, where the host pages under a view are readable and writable;
//! - on back ends that have one, a *unified address* that anyone may use with no lease or view.

mod file;
mod gather;
pub mod packing;
mod pieces;
mod quota;
mod step;
mod stock;
mod stream;

use std::any::Any;
use std::sync::{Arc, Weak};

pub use file::FileRange;
pub use gather::Gather;
pub use packing::{AWAITED_SIZES, PackStep, Packer, can_pack, shelves_bytes};
pub use pieces::Piece;
pub use quota::{Lender, Quota};
pub use step::{Backing, DiskStep, Frame, Locations, RegionId, Span, Step, Transfer};
pub use stock::HostSlots;
pub use stream::{Block, Fence, Queue, Signal, Stall, Stream};

use crate::{Advice, Device, Error, ErrorKind, Location, Result};

/// The most devices that one manager can have.
pub const MAX_DEVICES: usize = 14;

/// The facts about a back end that decisions depend on.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// How many devices it was opened with.
    pub devices: usize,
    /// The smallest page size; a power of two.
    pub min_page_bytes: u64,
    /// The page size to derive when the budget is ample.
    pub best_page_bytes: u64,
    /// The fewest frames that a device can work with.
    pub min_frames: u64,
    /// The most frames that all devices together may have.
    pub max_frames: u64,
    /// The size of the regions that ordinary buffers are carved from.
    pub arena_bytes: u64,
    /// Whether host pages can be mapped into a window, and frames can be staged in host memory.
    pub in_place: bool,
    /// Whether [`Step::Copy`] can go from one device to another.
    pub peer_copies: bool,
    /// Whether accesses to the unified address reach the [`FaultHandler`].
    pub faults: bool,
    /// Whether every address names one copy that the driver keeps coherent. Copies are then
    /// hints, and residency is an estimate.
    pub coherent: bool,
    /// Whether the host may touch memory while kernels run.
    pub concurrent: bool,
}

/// What a back end is told before it is used.
#[derive(Clone)]
pub struct Setup {
    /// The page size; a power of two.
    pub page_bytes: u64,
    /// The limit on memory pinned for files and adopted memory: registrations, rings and staged
    /// frames. The manager charges the staged frames, and the back end the rest, though never
    /// from a call that comes under the manager's lock or runs a step.
    pub pinned: Arc<Quota>,
    /// Whether the user asked for every operation to be synchronous, for debugging.
    pub synchronous: bool,
    /// Where faults go.
    pub faults: Weak<dyn FaultHandler>,
}

/// Where a region's bytes are when they are on no device.
#[derive(Clone, Debug)]
pub enum Home {
    /// Host pages, which come and go one at a time.
    Pages,
    /// A range of a file, never written.
    File(Arc<FileRange>),
    /// The user's memory at this address, which stays valid until the region is released.
    Adopted(usize),
}

/// The addresses of a region's first byte.
#[derive(Clone, Debug)]
pub struct Addresses {
    /// The window of each device.
    pub windows: Vec<u64>,
    /// The host address. For a file, a read-only mapping of it.
    pub host: u64,
    /// The unified address, if the back end has one.
    pub unified: Option<u64>,
}

/// An access to a page that is not mapped for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// A byte of the page, as a [`Span`] address.
    pub address: u64,
    /// Who touched it.
    pub by: Location,
    /// Whether the access was a write.
    pub write: bool,
    /// Whether it came through the window of the device `by`, and not the unified address.
    pub window: bool,
}

/// The manager's side of fault service.
pub trait FaultHandler: Send + Sync {
    /// Runs the engine and the steps that the fault needs, on the calling thread. They end in a
    /// [`Step::Expose`] of the page, or a [`Step::Regrant`] for a fault in a window, even if the
    /// engine had granted that before: a back end may revoke any mapping at any time.
    ///
    /// The steps after those, which prefetch, wait for [`work_ahead`](Self::work_ahead).
    fn fault(&self, fault: Fault) -> Result<()>;

    /// Runs queued steps on the calling thread while `is_idle` says so. Unless that ends it, the
    /// manager's own thread gets the rest. A back end calls it after it has answered a fault.
    fn work_ahead(&self, _is_idle: &dyn Fn() -> bool) {}
}

/// The mechanism of one kind of device.
///
/// [`execute`](Self::execute) is called by one thread at a time, in the order of the steps. Every
/// other method may be called by any thread at any time, some under the manager's lock, so
/// [`create_frame`](Self::create_frame) and [`decommit`](Self::decommit) must not wait for kernels or
/// for `execute`. A call that fails must leave everything as it was, or so that repeating the call
/// completes it. Dropping the back end waits for its work and frees all that it still holds.
///
/// # Safety
///
/// The manager turns the addresses from [`reserve`](Self::reserve) into slices. They must be valid
/// as described here, and each step must have exactly its documented effect.
pub unsafe trait Backend: Any + Send + Sync {
    /// The name that users choose it by.
    fn name(&self) -> &'static str;

    /// What it can do.
    fn capabilities(&self) -> Capabilities;

    /// The budget to use when the user sets none: the free memory less headroom.
    fn default_budget(&self, device: Device) -> Result<u64>;

    /// The most that all budgets may add up to, where going beyond it would not be an error that
    /// the manager can recover from.
    fn budget_limit(&self) -> Option<u64> {
        None
    }

    /// Called once, before any of the methods below.
    fn start(&mut self, setup: Setup) -> Result<()>;

    /// Readies its [`packer`](Self::packer). After a failure it works as it did before.
    fn start_packing(&mut self) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "it has no packed pages"))
    }

    /// Runs each [`Step::Packing`], once packing has been started.
    fn packer(&self) -> Option<&dyn Packer> {
        None
    }

    /// Fails in a process that was forked from the one that started the back end. The manager
    /// then refuses every call and frees nothing, since its threads and memory are the parent's.
    fn check_process(&self) -> Result<()> {
        Ok(())
    }

    /// Whether this thread is one that runs the back end's kernels. The manager then waits for
    /// nothing on it, and runs no step.
    fn is_in_kernel(&self) -> bool {
        false
    }

    /// Reserves addresses for `bytes` (above 0), rounded up to whole pages. It commits no memory.
    fn reserve(&self, region: RegionId, bytes: u64, home: Home) -> Result<Addresses>;

    /// Frees a region, with any host memory still at its addresses. Its steps and kernels have finished.
    fn release(&self, region: RegionId);

    /// Allocates a frame. [`OutOfDeviceMemory`](crate::ErrorKind::OutOfDeviceMemory) makes the
    /// engine go on with the frames that it has.
    fn create_frame(&self, frame: Frame) -> Result<()>;

    /// Where host pages come from, unless they get their memory by being touched.
    fn host_slots(&self) -> Option<&dyn HostSlots> {
        None
    }

    /// Says that the disk is about to fill a host page, which may be the time to give it its memory.
    fn commit(&self, _page: Span) {}

    /// Takes its host memory from a page of a [`Home::Pages`] region. No later step uses that memory
    /// for the page, though with [`host_slots`](Self::host_slots) earlier ones may be under way.
    fn decommit(&self, page: Span) -> Result<()>;

    /// Starts a step, ordered after the fences in `after`. Returns a fence that implies them, or
    /// `None` if the step is complete or has nothing that others must wait for.
    ///
    /// After an error the same step is tried again later, and no other step before it. So a copy
    /// that cannot read its file, which may never succeed, returns [`Fence::failed`] instead.
    fn execute(&self, step: &Step, after: &[Fence]) -> Result<Option<Fence>>;

    /// Whether the step only queues work, in less time than it takes to wake the mover thread. It is
    /// called under the mover's lock, while no step is running.
    fn is_quick(&self, _step: &Step) -> bool {
        false
    }

    /// The further duties of a [coherent](Capabilities::coherent) back end.
    fn driver_paging(&self) -> Option<&dyn DriverPaging> {
        None
    }

    /// Lets the frames of this region be mapped in the first device's window as late as
    /// [`grant_access`](Self::grant_access), which then comes before any kernel uses them.
    fn map_lazily(&self, _region: Span) -> Result<()> {
        Ok(())
    }

    /// Starts or ends the mapping of such frames before that call, by a thread of the back end's.
    fn map_ahead(&self, _on: bool) {}

    /// Takes away the first device's access to the pages of `span` that no span of `kept` touches,
    /// stale mappings included. The device is idle. Steps do not need that access.
    fn revoke_access(&self, _span: Span, _kept: &[Span]) -> Result<()> {
        Ok(())
    }

    /// Gives kernels access to the mapped pages that `span` touches.
    fn grant_access(&self, _span: Span) -> Result<()> {
        Ok(())
    }

    /// Makes a stream.
    fn create_stream(&self, device: Device) -> Result<Stream>;

    /// Wraps a stream that the caller owns. A back end without such handles returns a stream
    /// whose work is whatever the calling thread does.
    ///
    /// # Safety
    ///
    /// `handle` must be a stream of `device` that outlives the result and its clones.
    unsafe fn borrow_stream(&self, device: Device, handle: u64) -> Result<Stream>;

    /// Whether leases can use this stream.
    fn accepts(&self, stream: &Stream) -> bool;

    /// Waits for all work on every device, the user's included.
    fn synchronize(&self) -> Result<()>;

    /// The same wait, for a caller with nobody to tell: a kernel's failure stays to be reported.
    fn wait_until_idle(&self) -> Result<()> {
        self.synchronize()
    }
}

/// A driver that pages by itself: it takes advice, and may have the host and kernels take turns.
pub trait DriverPaging {
    /// Passes advice on. Returns false if the platform lacks it.
    fn advise(&self, span: Span, advice: Advice, set: bool) -> Result<bool>;

    /// Drops the advice on a buffer that is being freed. It must not wait for the device.
    fn forget_advice(&self, buffer: Span);

    /// Without [`Capabilities::concurrent`]: makes the bytes safe for the host to touch, whatever
    /// kernels others launch, until [`end_view`](Self::end_view). The devices are idle.
    fn begin_view(&self, span: Span) -> Result<()>;

    /// Undoes one successful [`begin_view`](Self::begin_view).
    fn end_view(&self, span: Span) -> Result<()>;

    /// How many hints of its own the back end dropped because the platform lacks them.
    fn ignored_hints(&self) -> u64;
}
