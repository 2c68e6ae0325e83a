//! A region's addresses and its host side.
//!
//! One reservation holds the unified address and then each device's window, with a gap after each
//! so that an overrun faults.

use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use um_core::backend::{Addresses, FileRange, Home, RegionId, Span};
use um_core::{Device, Error, ErrorKind, Result};

use crate::mailbox::Mailbox;
use crate::registry::{self, Registration};
use crate::store::{Extent, Memory, Store};
use crate::sys::{HUGE_PAGE, Reservation};

pub(crate) enum HostSide {
    Pages(Extent),
    File(Arc<FileRange>, Option<MmapRaw>),
    Adopted(usize),
}

pub(crate) struct Region {
    pub(crate) id: RegionId,
    pub(crate) host: HostSide,
    /// The size of the host side, which for a file or adopted memory may end within a page.
    host_bytes: usize,
    /// The size in whole pages.
    bytes: usize,
    stride: usize,
    devices: usize,
    // Declared first of the two, so that the handler forgets the addresses before they are reused.
    _registration: Registration,
    addresses: Reservation,
}

/// What every region of one back end has in common.
pub(crate) struct Layout {
    pub(crate) page: usize,
    pub(crate) devices: usize,
    pub(crate) store: Store,
    pub(crate) mailbox: &'static Mailbox,
}

impl Region {
    pub(crate) fn new(id: RegionId, bytes: u64, home: Home, layout: &Layout) -> Result<Self> {
        if !(1..=RegionId::MAX_BYTES).contains(&bytes) {
            let most = RegionId::MAX_BYTES;
            return Err(Error::invalid(format!("a region has 1 to {most} bytes, not {bytes}")));
        }
        let exact = bytes as usize;
        let bytes = exact.next_multiple_of(layout.page);
        let (host, host_bytes) = match home {
            Home::Pages => (HostSide::Pages(layout.store.extend(bytes)?), bytes),
            Home::File(range) => (map_file(range, exact)?, exact),
            // A copy would fault while it held the turn that serving the fault needs.
            Home::Adopted(address) if registry::find(address).is_some() => {
                return Err(Error::invalid("cannot adopt memory that is already managed"));
            }
            Home::Adopted(address) => (HostSide::Adopted(address), exact),
        };
        let stride = (bytes + 1).next_multiple_of(HUGE_PAGE.max(layout.page));
        let devices = layout.devices;
        let all = stride * (devices + 1);
        let addresses = Reservation::new(all)?;
        let start = addresses.start();
        let _registration = registry::register(start..start + all, layout.mailbox);
        Ok(Self { id, host, host_bytes, bytes, stride, devices, _registration, addresses })
    }

    pub(crate) fn addresses(&self) -> Addresses {
        let whole = self.id.span(0, 0);
        Addresses {
            windows: (0..self.devices)
                .map(|n| self.window(Device(n), whole).start as u64)
                .collect(),
            host: self.host_address() as u64,
            unified: Some(self.addresses.start() as u64),
        }
    }

    pub(crate) fn host_address(&self) -> usize {
        match &self.host {
            HostSide::Pages(extent) => extent.memory.alias,
            HostSide::File(_, mapping) => mapping.as_ref().map_or(0, |all| all.as_ptr() as usize),
            HostSide::Adopted(address) => *address,
        }
    }

    /// The host pages at the start of `span`.
    pub(crate) fn host_memory(&self, span: Span) -> Result<Memory> {
        match &self.host {
            HostSide::Pages(extent) => Ok(extent.memory.add(span.offset() as usize)),
            _ => {
                let message = "a file or adopted memory cannot be mapped in place";
                Err(Error::new(ErrorKind::Unsupported, message))
            }
        }
    }

    pub(crate) fn holds(&self, span: Span) -> bool {
        span.start <= span.end && span.offset() + span.len() <= self.bytes as u64
    }

    /// The part of `span` that has a host side.
    pub(crate) fn on_host(&self, span: Span) -> Span {
        span.clip(self.id.span(0, self.host_bytes as u64))
    }

    pub(crate) fn unified(&self, span: Span) -> Range<usize> {
        let start = self.addresses.start() + span.offset() as usize;
        start..start + span.len() as usize
    }

    pub(crate) fn window(&self, device: Device, span: Span) -> Range<usize> {
        let (unified, shift) = (self.unified(span), (device.0 + 1) * self.stride);
        unified.start + shift..unified.end + shift
    }

    /// The unified address and all windows.
    pub(crate) fn extent(&self) -> Range<usize> {
        self.addresses.start()..self.addresses.start() + self.stride * (self.devices + 1)
    }

    /// The engine's address for one of ours, and the device whose window it is in.
    pub(crate) fn locate(&self, address: usize) -> Option<(u64, Option<Device>)> {
        let distance = address.checked_sub(self.addresses.start())?;
        let (part, offset) = (distance / self.stride, distance % self.stride);
        (part <= self.devices && offset < self.bytes)
            .then(|| (self.id.span(offset as u64, 0).start, part.checked_sub(1).map(Device)))
    }
}

fn map_file(range: Arc<FileRange>, bytes: usize) -> Result<HostSide> {
    if !range.can_be_mapped() {
        return Ok(HostSide::File(range, None));
    }
    let mapping = MmapOptions::new()
        .offset(range.offset())
        .len(bytes)
        .map_raw_read_only(range.file())
        .map_err(|cause| Error::with_source(ErrorKind::Io, "cannot map a buffer's file", cause))?;
    Ok(HostSide::File(range, Some(mapping)))
}
