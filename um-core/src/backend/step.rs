//! The steps that the engine gives to back ends, and the names for memory that they use.

use std::fmt;

use crate::{Device, Location};

/// A region's number. It is reused after the region is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegionId(pub u32);

impl RegionId {
    const OFFSET_BITS: u32 = 44;
    /// The size limit of a region: 16 TiB, less the gap that keeps spans of two regions apart.
    pub const MAX_BYTES: u64 = (1 << Self::OFFSET_BITS) - (1 << 32);
    /// How many regions can exist at once.
    pub const COUNT: u32 = 1 << (63 - Self::OFFSET_BITS);

    /// The region that a [`Span`] address lies in.
    pub const fn of(address: u64) -> Self {
        Self((address >> Self::OFFSET_BITS) as u32)
    }

    /// The span of `bytes` at `offset` in this region.
    pub const fn span(self, offset: u64, bytes: u64) -> Span {
        let start = ((self.0 as u64) << Self::OFFSET_BITS) + offset;
        Span { start, end: start + bytes }
    }
}

/// A range of bytes within one region. Its addresses are the engine's own: the region's number in
/// the high bits and the offset in the low ones, the same in every run and on every back end.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    /// The first byte.
    pub start: u64,
    /// One past the last byte.
    pub end: u64,
}

impl Span {
    /// The region that it lies in.
    pub const fn region(self) -> RegionId {
        RegionId::of(self.start)
    }

    /// Its first byte's offset in the region.
    pub const fn offset(self) -> u64 {
        self.start & ((1 << RegionId::OFFSET_BITS) - 1)
    }

    /// Its size in bytes.
    pub const fn len(self) -> u64 {
        self.end - self.start
    }

    /// Whether it has no bytes.
    pub const fn is_empty(self) -> bool {
        self.start >= self.end
    }

    /// The bytes that it shares with `other`; empty if there are none.
    pub fn clip(self, other: Span) -> Span {
        let start = self.start.max(other.start);
        Span { start, end: self.end.min(other.end).max(start) }
    }

    /// Cuts it at every multiple of `bytes`, a power of two such as the page size.
    pub fn split(self, bytes: u64) -> impl Iterator<Item = Span> {
        let mut start = self.start;
        std::iter::from_fn(move || {
            let piece = Span { start, end: self.end.min((start | (bytes - 1)) + 1) };
            start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:#x}+{:#x}", self.region().0, self.offset(), self.len())
    }
}

/// One page of memory that a device's window can map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// A number that no other frame of this manager has had.
    pub id: u32,
    /// The device that uses it.
    pub device: Device,
    /// Whether it is host memory that stands in for device memory, outside the budget. Pages of
    /// files and adopted memory are staged in such frames, because they cannot be mapped in place.
    pub staged: bool,
}

/// The memory behind a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// The page's own host memory: committed pages, or the file or adopted memory.
    Host,
    /// A frame.
    Frame(Frame),
}

/// A set of locations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Locations(u16);

impl Locations {
    /// The empty set.
    pub const NONE: Self = Self(0);

    /// The set of one location.
    pub const fn only(location: Location) -> Self {
        match location {
            Location::Host => Self(1),
            Location::Device(device) => Self(2 << device.0),
        }
    }

    /// This set and `location`.
    pub const fn with(self, location: Location) -> Self {
        Self(self.0 | Self::only(location).0)
    }

    /// This set less `location`.
    pub const fn without(self, location: Location) -> Self {
        Self(self.0 & !Self::only(location).0)
    }

    /// Whether `location` is a member.
    pub const fn contains(self, location: Location) -> bool {
        self.0 & Self::only(location).0 != 0
    }

    /// The members, the host first.
    pub fn iter(self) -> impl Iterator<Item = Location> {
        (0..(u16::BITS - self.0.leading_zeros()) as usize)
            .map(|bit| bit.checked_sub(1).map_or(Location::Host, |n| Device(n).into()))
            .filter(move |location| self.contains(*location))
    }
}

/// One unit of a back end's work. Spans may cover several adjacent pages.
///
/// A device as the end of a copy, or the place of a zeroing, means the frames that are mapped in
/// its window at that span.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Maps whole pages, which are unmapped, into a window for reading and writing. `after` holds
    /// the frames' last users: the copies and zeroings that follow must not write to the frames
    /// before those fences.
    ///
    /// While a back end serves a fault, and until the kernels whose fences it skipped have ended, a
    /// kernel can be using this page before it is filled. This step must then only note the backing
    /// and leave the window revoked, until [`Step::Regrant`].
    Map {
        /// Whose window.
        device: Device,
        /// The pages.
        span: Span,
        /// The memory for each page.
        backing: Vec<Backing>,
    },
    /// Ends the mapping of whole pages, once the fences in `after` have passed. A back end without
    /// faults may put this off until the address or the memory is needed.
    Unmap {
        /// Whose window.
        device: Device,
        /// The pages.
        span: Span,
        /// The memory that each page had.
        backing: Vec<Backing>,
    },
    /// Copies bytes.
    Copy {
        /// The bytes.
        span: Span,
        /// Where they are valid.
        from: Location,
        /// Where they are needed.
        to: Location,
    },
    /// Sets bytes to zero.
    Zero {
        /// The bytes.
        span: Span,
        /// Where.
        at: Location,
    },
    /// Says that the content of whole pages is dead: they are zeroed before any other use. Only a
    /// coherent back end gets it, since its driver would otherwise go on moving those bytes.
    Discard {
        /// The pages.
        span: Span,
    },
    /// Answers a fault in a window: opens the page's mapping there, and if it is writable, revokes
    /// the windows that show other memory. A copy or zeroing that may overtake a kernel must first
    /// revoke the page in every window.
    Regrant {
        /// Whose window.
        device: Device,
        /// The page.
        span: Span,
        /// Whether kernels may write. If not, a write must fault.
        writable: bool,
    },
    /// Maps one page at the unified address, in place of what was there.
    Expose {
        /// The page.
        span: Span,
        /// Its memory, which holds all of its bytes.
        backing: Backing,
        /// Who may use it. Anyone else should fault.
        to: Locations,
        /// Whether they may write.
        writable: bool,
    },
    /// Makes every access to these pages at the unified address fault.
    Conceal {
        /// The pages.
        span: Span,
    },
    /// Works on a packed page. The manager gives it to the back end's [`Packer`](super::Packer).
    Packing(Box<super::PackStep>),
    /// Frees a frame that is unmapped, once the fences in `after` have passed.
    DestroyFrame(Frame),
    /// The engine has done with a host page. The manager handles this step, and does not pass it on.
    ReleaseHost(Span),
    /// Work for the disk. The manager handles this step too.
    Disk(DiskStep),
}

/// Work on the spill file, or on a buffer's writable file. Later steps do not wait for it: the
/// engine is told the outcome of a read or a write by an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskStep {
    /// Writes from a host page. In the spill file that replaces all that the page had there.
    Write(Transfer),
    /// Reads into a host page.
    Read(Transfer),
    /// Frees a page's room in the spill file.
    Free(Span),
}

/// The bytes of one page that go to the disk or come from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The whole page.
    pub page: Span,
    /// The bytes, in order.
    pub parts: Vec<Span>,
}
