//! Everything that goes into the engine: its settings, its inputs and the answers of the machine.

use smallvec::SmallVec;

use super::HeapInput;
use crate::backend::{Fault, Frame, RegionId, Span};
use crate::{Access, Advice, Device, Location, Result};

/// What decisions depend on, apart from the inputs, the policy and the prefetcher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The page size; a power of two.
    pub page_bytes: u64,
    /// Each device's budget in bytes; at least one page.
    pub budgets: Vec<u64>,
    /// The pipeline depth. A device with fewer than four times as many frames uses less.
    pub depth: usize,
    /// The seed given to policies.
    pub seed: u64,
    /// See [`Capabilities::in_place`](crate::backend::Capabilities::in_place).
    pub in_place: bool,
    /// See [`Capabilities::peer_copies`](crate::backend::Capabilities::peer_copies).
    pub peer_copies: bool,
    /// See [`Capabilities::coherent`](crate::backend::Capabilities::coherent).
    pub coherent: bool,
    /// Whether pages may be packed. That takes one device, and memory that is not coherent.
    pub pack: bool,
    /// Whether a file's pages are packed only on the device, and so take no host memory.
    pub files_stay: bool,
}

impl Settings {
    /// One fully capable device, with depth 0 and seed 0.
    pub fn new(page_bytes: u64, budget: u64) -> Self {
        Self {
            page_bytes,
            budgets: vec![budget],
            depth: 0,
            seed: 0,
            in_place: true,
            peer_copies: true,
            coherent: false,
            pack: false,
            files_stay: false,
        }
    }
}

/// What a region holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RegionKind {
    /// Buffers with pages of their own, zero at first.
    Paged,
    /// Small buffers that share pages, zero at first.
    SmallBuffers,
    /// Buffers that this device may use at any time, zero at first.
    AlwaysMapped(Device),
    /// A read-only file range. All of it holds data from the start.
    File,
    /// The user's own memory. All of it holds data from the start.
    Adopted,
    /// A range of a file that its host pages are read from and written to.
    WritableFile {
        /// Whether the file is new, and holds only zeros.
        blank: bool,
    },
}

impl RegionKind {
    /// Whether its home is made of our host pages, which can be mapped in place.
    pub(crate) fn has_host_pages(self) -> bool {
        !matches!(self, Self::File | Self::Adopted)
    }

    /// Whether buffers are carved from it. Any other region is one buffer, which may hold data.
    pub(crate) fn is_arena(self) -> bool {
        !matches!(self, Self::File | Self::Adopted | Self::WritableFile { .. })
    }
}

/// The ranges of a lease or a view.
pub type Ranges = SmallVec<[(Span, Access); 2]>;

/// One call on the engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    /// A region comes into being.
    Reserve {
        /// Its number, which must be free.
        region: RegionId,
        /// Its size.
        bytes: u64,
        /// What it holds.
        kind: RegionKind,
    },
    /// A region ends, with all its data.
    Unreserve(RegionId),
    /// Opens a lease (at a device) or a view (at the host) on all of the ranges or none.
    Open {
        /// Names it until it is closed. No other open one has this number.
        ticket: u64,
        /// Who uses the ranges.
        at: Location,
        /// The ranges.
        ranges: Ranges,
    },
    /// Opens a lease by index. Pages move for it only as they earn it, and nothing is guessed after.
    OpenRows {
        /// As for [`Open`](Self::Open).
        ticket: u64,
        /// A device.
        at: Location,
        /// Ranges around the rows. They leave out those that reach the device by other means.
        ranges: Ranges,
        /// An address in each page of the rows, and the bytes asked of that page, repeats included.
        asked: Vec<(u64, u64)>,
    },
    /// Closes a lease or a view.
    Close(u64),
    /// An access with no lease or view.
    Fault(Fault),
    /// A buffer begins. If it is always mapped it gets memory; of any other, policies learn the bounds.
    Allocate(Span),
    /// Brings a range to a location.
    Prefetch(Span, Location),
    /// Takes a range off every device, apart from pinned pages.
    Evict(Span),
    /// Makes a range read as zero.
    Discard(Span),
    /// A buffer ends.
    Free {
        /// The buffer.
        span: Span,
        /// The stretch around it that no buffer uses now.
        vacant: Span,
    },
    /// Sets advice on a range (true) or unsets it.
    Advise(Span, Advice, bool),
    /// Changes a device's budget.
    SetBudget(Device, u64),
    /// The device's copy of these file bytes could not be read.
    Invalidate(Span, Device),
    /// A call on a program's heap.
    Heap(HeapInput),
    /// Limits the host's memory, before any region is reserved.
    LimitHost {
        /// The limit.
        bytes: u64,
        /// Whether there is a spill file.
        spill: bool,
    },
    /// Takes this much of the limit for something that the engine does not know.
    BorrowHost(u64),
    /// Gives such bytes back.
    RepayHost(u64),
    /// How a step has ended: see [`Engine::due_before`](super::Engine::due_before).
    Outcome {
        /// Names the step.
        ticket: u64,
        /// 0 if it failed.
        value: u64,
    },
    /// The outcome of a step that finds a packed size.
    Packed {
        /// Names the step.
        ticket: u64,
        /// The page's address. It is for replays in which other steps are taken.
        address: u64,
        /// The size.
        bytes: u64,
    },
    /// Lets the pages whose writes to disk failed be tried again.
    RetryWrites,
    /// Writes a range to its writable file.
    Flush(Span),
}

/// The machine's answers when the engine needs memory. An error refuses it.
pub trait Supply {
    /// Allocates a frame. After [`OutOfDeviceMemory`](crate::ErrorKind::OutOfDeviceMemory) the
    /// engine lowers the budget to the frames that it has, and goes on.
    fn frame(&mut self, frame: Frame) -> Result<()>;

    /// Commits a host page.
    fn host_page(&mut self, page: Span) -> Result<()>;

    /// Whether [`Input::LimitHost`] holds. Recorded outcomes fit only the run that had them, so a
    /// replay under other settings has no limit and no disk.
    fn has_host_limit(&self) -> bool {
        true
    }
}

/// A machine that never refuses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unlimited;

impl Supply for Unlimited {
    fn has_host_limit(&self) -> bool {
        false
    }

    fn frame(&mut self, _frame: Frame) -> Result<()> {
        Ok(())
    }

    fn host_page(&mut self, _page: Span) -> Result<()> {
        Ok(())
    }
}
