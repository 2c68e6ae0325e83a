//! Where bytes can be, and what users can say about where they should be.

use std::fmt;

/// One of a manager's devices, counted from 0 in the order they were configured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device(pub usize);

/// A memory that can hold a copy of a buffer's bytes. There will be no third kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Location {
    /// Host memory, or the file or adopted memory that is the buffer's home.
    Host,
    /// The memory of a device.
    Device(Device),
}

/// A standing hint about a range. It applies to every page that the range touches, means the same
/// on every back end and never changes data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Advice {
    /// Readers get copies of their own instead of taking the page from each other. A write
    /// collapses the copies.
    ReadMostly,
    /// On a device: the page is evicted from it last, and never settles in place. On the host:
    /// devices use the page in place.
    PreferredLocation(Location),
    /// The device uses the page in place when it is not already there.
    AccessedBy(Device),
    /// The page moves to the device now and is not evicted. It counts against the budget.
    Pin(Device),
}

impl From<Device> for Location {
    fn from(device: Device) -> Self {
        Self::Device(device)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {}", self.0)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Device(device) => device.fmt(f),
        }
    }
}

/// What a lease or a view will do with its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Only read it. The pages stay clean.
    Read,
    /// Read and write it.
    Write,
    /// Replace it. Nothing is copied in, and the range starts as zeros.
    Overwrite,
}

impl Access {
    pub(crate) fn writes(self) -> bool {
        self != Self::Read
    }
}

/// Where a page is, as one device sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Residence {
    /// It holds no data and costs no memory.
    Untouched,
    /// Its data is on the host, in its file or on another device.
    Elsewhere,
    /// The device uses it from host memory.
    InPlace,
    /// It has a frame on the device.
    Resident,
}
