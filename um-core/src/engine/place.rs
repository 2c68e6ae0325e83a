//! Where valid bytes can be. Programs see less: a [`Location`] is memory that they can use.

use crate::backend::MAX_DEVICES;
use crate::{Device, Location};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// The page's host page, or its read-only file or adopted memory.
    Host,
    /// The page's frame on a device.
    Device(Device),
    /// The spill file, or the buffer's writable file. Only the host page is read from it.
    Disk,
    /// The page's packed copy, on the device or on the host.
    Packed,
}

impl From<Location> for Place {
    fn from(location: Location) -> Self {
        match location {
            Location::Host => Self::Host,
            Location::Device(device) => Self::Device(device),
        }
    }
}

impl From<Device> for Place {
    fn from(device: Device) -> Self {
        Self::Device(device)
    }
}

/// A set of places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Places(u32);

impl Places {
    pub const NONE: Self = Self(0);

    pub fn only(place: impl Into<Place>) -> Self {
        Self(match place.into() {
            Place::Host => 1,
            Place::Device(device) => 2 << device.0,
            Place::Disk => 2 << MAX_DEVICES,
            Place::Packed => 4 << MAX_DEVICES,
        })
    }

    pub fn with(self, place: impl Into<Place>) -> Self {
        Self(self.0 | Self::only(place).0)
    }

    pub fn without(self, place: impl Into<Place>) -> Self {
        Self(self.0 & !Self::only(place).0)
    }

    pub fn contains(self, place: impl Into<Place>) -> bool {
        self.0 & Self::only(place).0 != 0
    }

    /// The member to copy from: the host if it is one, which holds up no device.
    pub fn source(self) -> Option<Location> {
        match self.0.trailing_zeros() as usize {
            0 => Some(Location::Host),
            bit => (bit <= MAX_DEVICES).then(|| Device(bit - 1).into()),
        }
    }
}
