//! The memory behind a buffer, and the open leases and views that keep it alive.
//!
//! A guard owns a share of its allocation. So memory is never freed under a guard, and a forgotten
//! guard leaks its buffer and keeps its range in conflict for good.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use smallvec::SmallVec;

use crate::backend::{Span, Stream};
use crate::engine::{Ranges, RegionKind};
use crate::manager::{Region, hand_off};
use crate::{Access, Device, Manager, Result};

pub(super) struct Allocation {
    pub manager: Manager,
    pub region: Arc<Region>,
    /// All of its capacity.
    pub span: Span,
    /// Whether its unified address has been handed out.
    pub exposed: AtomicBool,
    /// The owner of adopted memory.
    pub adopted: Option<Box<dyn Any + Send + Sync>>,
}

impl Allocation {
    pub fn new(manager: &Manager, region: Arc<Region>, span: Span) -> Self {
        Self {
            manager: manager.clone(),
            region,
            span,
            exposed: AtomicBool::new(false),
            adopted: None,
        }
    }

    pub fn zeroed(manager: &Manager, bytes: u64, kind: RegionKind) -> Result<Self> {
        let (region, span) = manager.shared().allocate(bytes, kind)?;
        Ok(Self::new(manager, region, span))
    }

    /// After a guard has failed to end. In a policy it never will, so it counts as forgotten.
    pub fn keep_if_in_policy(self: &Arc<Self>) {
        if self.manager.shared().is_in_engine() {
            std::mem::forget(self.clone());
        }
    }

    pub fn window(&self, span: Span, device: Device) -> Option<u64> {
        self.region.addresses.windows.get(device.0).map(|base| base + span.offset())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.manager.shared().is_reentered() {
            let mut same = Self::new(&self.manager, self.region.clone(), self.span);
            same.adopted = self.adopted.take();
            return hand_off(move || drop(same));
        }
        if matches!(self.region.kind, RegionKind::WritableFile { .. }) {
            self.manager.shared().flush_and_free(&self.region);
        } else if let Err(error) = self.manager.shared().free(&self.region, self.span) {
            tracing::warn!(%error, "a buffer could not be freed, and is kept");
            // A device may still be copying to or from it.
            std::mem::forget(self.adopted.take());
        }
        self.manager.shared().flush_dropped();
    }
}

/// One range of one buffer, and what is to be done with it.
#[doc(hidden)]
#[derive(Clone)]
pub struct Part {
    pub(super) allocation: Arc<Allocation>,
    pub(super) span: Span,
    pub(super) access: Access,
}

/// An open lease on one or more ranges.
#[doc(hidden)]
pub struct OpenLease {
    pub(super) stream: Stream,
    manager: Manager,
    ticket: Option<u64>,
    ranges: Ranges,
    allocations: SmallVec<[Arc<Allocation>; 2]>,
}

impl OpenLease {
    pub(super) fn new(
        manager: &Manager,
        parts: impl IntoIterator<Item = Part>,
        stream: &Stream,
    ) -> Result<Self> {
        Self::by_index(manager, parts, None, stream)
    }

    /// With `asked`, a lease by index: see [`Input::OpenRows`](crate::engine::Input::OpenRows).
    pub(super) fn by_index(
        manager: &Manager,
        parts: impl IntoIterator<Item = Part>,
        asked: Option<&[(u64, u64)]>,
        stream: &Stream,
    ) -> Result<Self> {
        let (mut ranges, mut allocations) = (Ranges::new(), SmallVec::new());
        for Part { allocation, span, access } in parts {
            if allocation.manager != *manager {
                return Err(crate::Error::invalid("the buffer belongs to another manager"));
            }
            ranges.push((span, access));
            allocations.push(allocation);
        }
        let ticket = Some(manager.shared().open_lease(&ranges, asked, stream)?);
        Ok(Self { stream: stream.clone(), manager: manager.clone(), ticket, ranges, allocations })
    }

    /// Where one of its parts starts on its device.
    pub(super) fn address(&self, part: &Part) -> u64 {
        part.allocation.region.addresses.windows[self.stream.device().0] + part.span.offset()
    }

    pub(super) fn close(&mut self) -> Result<()> {
        let Some(ticket) = self.ticket.take() else { return Ok(()) };
        // After an error the range stays open in the engine, until a later call can end it.
        let closed = self.manager.shared().close_lease(ticket, &self.ranges, &self.stream);
        closed.inspect_err(|_| self.allocations.iter().for_each(Allocation::keep_if_in_policy))
    }
}

impl Drop for OpenLease {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "a lease could not be released");
        }
    }
}
