//! Carrying out the engine's steps as hints, on a device's inward or outward stream.
//!
//! Only zeroing and the copies of files and adopted memory change data. A hint that is lost costs
//! time, because the driver then pages on demand.

use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUmem_advise::*;
use um_core::backend::{Backing, Fence, Locations, Span, Step};
use um_core::{Device, Error, ErrorKind, Location, Result};

use super::ManagedBackend;
use super::calls::Place;
use super::region::{Region, Told, merged};
use crate::driver::cu;
use crate::home::zero_host;
use crate::profile::Profiled;

type Started = Result<Option<Fence>>;

impl ManagedBackend {
    pub(super) fn run(&self, step: &Step, after: &[Fence]) -> Started {
        match *step {
            Step::Map { device, span, ref backing } => self.map(device, span, backing, after),
            Step::Unmap { device, span, .. } => self.unmap(device, span, after),
            Step::Copy { span, from, to } => {
                let _range = Profiled::new(format_args!("um copy to {to}"));
                self.copy(&*self.region(span)?, span, from, to, after)
            }
            Step::Zero { span, at } => {
                let _range = Profiled::new(format_args!("um zero"));
                self.zero(&*self.region(span)?, span, at, after)
            }
            Step::Discard { span } => self.discard(&*self.region(span)?, Device(0), span, after),
            Step::DestroyFrame(_) => Ok(None),
            _ => Err(Error::new(ErrorKind::Unsupported, format!("cuda-managed has no {step:?}"))),
        }
    }

    pub(super) fn place(&self, location: Location) -> Place {
        match location {
            Location::Host => None,
            Location::Device(device) => Some(self.gpus.get(device).ordinal),
        }
    }

    /// Whether the platform takes hints. If not, this one is counted.
    fn takes_hint(&self) -> bool {
        self.ignored_hints.fetch_add((!self.concurrent).into(), Relaxed);
        self.concurrent
    }

    /// Pages that get no frame are advised as accessed by the device, or its first touch would
    /// migrate them past the budget.
    fn map(&self, device: Device, span: Span, backing: &[Backing], after: &[Fence]) -> Started {
        if !self.concurrent {
            return Ok(None);
        }
        let (region, lane) = (self.region(span)?, &self.links[device.0].inward);
        let pages = span.split(self.page_bytes).zip(backing);
        let on_card = |backing: &Backing| matches!(backing, Backing::Frame(frame) if !frame.staged);
        let _current = lane.context.enter()?;
        for run in merged(pages.filter(|(_, backing)| !on_card(backing)).map(|(page, _)| page)) {
            let (extent, user) = (region.extent(device, run), self.place(device.into()));
            self.calls.advise(extent, CU_MEM_ADVISE_SET_ACCESSED_BY, user)?;
            self.note(&region, run, |told| told.in_place = told.in_place.with(device.into()));
        }
        self.duplicate(&region, span, false, |told| told.in_place.contains(device.into()))?;
        self.duplicate(&region, span, true, |told| told.in_place == Locations::NONE)?;
        // The pages that make room must not be pushed out while their kernels run.
        lane.follow(after)?;
        self.place_on_host(&region, device, span, after)
    }

    /// Sends the pages that `device` uses in place to the host. Advice alone does not: memory that
    /// is nowhere yet appears wherever it is first touched.
    fn place_on_host(
        &self,
        region: &Region,
        device: Device,
        span: Span,
        after: &[Fence],
    ) -> Started {
        let wanted = |told: Told| {
            told.in_place.contains(device.into()) && !told.sent.contains(Location::Host)
        };
        let runs = self.runs(region, span, wanted);
        if runs.is_empty() {
            return Ok(None);
        }
        let extents: Vec<_> = runs.iter().map(|run| region.extent(device, *run)).collect();
        let lane = &self.links[device.0].inward;
        let fence = lane.run(after, |stream| self.calls.prefetch(&extents, None, stream))?;
        for part in runs.iter().flat_map(|run| run.split(self.page_bytes)) {
            if part.len() == self.page_bytes {
                self.note(region, part, |told| told.sent = told.sent.with(Location::Host));
            }
        }
        Ok(fence)
    }

    fn unmap(&self, device: Device, span: Span, after: &[Fence]) -> Started {
        if !self.concurrent {
            return Ok(None);
        }
        let (region, at) = (self.region(span)?, Location::Device(device));
        let _current = self.gpus.get(device).context.enter()?;
        let ours = |told: Told| told.in_place.contains(at) && !told.accessed_by.contains(at);
        for run in self.runs(&region, span, ours) {
            let extent = region.extent(device, run);
            self.calls.advise(extent, CU_MEM_ADVISE_UNSET_ACCESSED_BY, self.place(at))?;
        }
        self.note(&region, span, |told| {
            (told.in_place, told.sent) =
                (told.in_place.without(at), told.sent.without(Location::Host));
        });

        // The home has the bytes of such a window, so they need not go to the host a second time.
        if region.home.is_some()
            && let Some(fence) = self.discard(&region, device, span, after)?
        {
            return Ok(Some(fence));
        }
        if region.home.is_none() {
            self.duplicate(&region, span, false, |told| told.sent.contains(at))?;
            // Of a page's copies, that on another device is the one to keep.
            for other in (0..self.links.len()).map(Device).filter(|other| *other != device) {
                let shared = |told: Told| {
                    told.single && told.sent.contains(at) && told.sent.contains(other.into())
                };
                self.prefetch(
                    &region,
                    device,
                    &self.runs(&region, span, shared),
                    other.into(),
                    after,
                )?;
            }
        }
        // Pages that a write-back or another device has taken are gone already.
        let runs = self.runs(&region, span, |told| told.sent.contains(at));
        self.prefetch(&region, device, &runs, Location::Host, after)
    }

    fn copy(
        &self,
        region: &Region,
        span: Span,
        from: Location,
        to: Location,
        after: &[Fence],
    ) -> Started {
        let device = match (from, to) {
            (_, Location::Device(device)) | (Location::Device(device), _) => device,
            _ => return Err(Error::invalid("a copy has a device at one end")),
        };
        let Some(home) = &region.home else {
            return if self.takes_hint() {
                self.prefetch(region, device, &[span], to, after)
            } else {
                Ok(None)
            };
        };
        let (link, window) = (&self.links[device.0], region.address(device, span));
        let (offset, bytes) = (span.offset(), span.len());
        if to == Location::Host {
            // SAFETY: both ranges are the region's, and `after` has every earlier user.
            return unsafe { home.copy_out(window, offset, bytes, &link.outward, after) };
        }
        self.populate(region, device, span, after)?;
        let Location::Device(from) = from else {
            // SAFETY: as above.
            return unsafe { home.copy_in(offset, window, bytes, &link.inward, after) };
        };
        let source = region.address(from, span);
        // SAFETY: as above.
        link.inward.run(after, |stream| unsafe {
            cu!(cuMemcpyAsync(window, source, bytes as usize, stream))
        })
    }

    fn zero(&self, region: &Region, span: Span, at: Location, after: &[Fence]) -> Started {
        let by_cpu = |address: u64| {
            after.iter().try_for_each(|fence| fence.wait())?;
            // SAFETY: the host may touch these bytes now, and their last users have ended.
            unsafe { zero_host(address, span.len()) };
            Ok(None)
        };
        let by_gpu = |device: Device| {
            let address = region.address(device, span);
            // SAFETY: the bytes are the region's, and `after` has every earlier user.
            let fill =
                |stream| unsafe { cu!(cuMemsetD8Async(address, 0, span.len() as usize, stream)) };
            self.links[device.0].inward.run(after, fill)
        };
        match (at, &region.home) {
            (Location::Host, Some(home)) => by_cpu(home.address + span.offset()),
            // Only the side whose turn it is may touch the memory.
            (_, None) if !self.concurrent => match *region.views.lock() {
                0 => by_gpu(Device(0)),
                _ => by_cpu(region.address(Device(0), span)),
            },
            (Location::Host, None) => by_cpu(region.address(Device(0), span)),
            (Location::Device(device), _) => {
                self.populate(region, device, span, after).and_then(|()| by_gpu(device))
            }
        }
    }

    /// Puts the memory on the device before we write it there, or on the host if it is used in place.
    fn populate(&self, region: &Region, device: Device, span: Span, after: &[Fence]) -> Result<()> {
        if self.takes_hint() {
            let runs = self.runs(region, span, |told| !told.in_place.contains(device.into()));
            self.prefetch(region, device, &runs, device.into(), after)?;
            self.place_on_host(region, device, span, after)?;
        }
        Ok(())
    }

    /// Queues a move of parts of `device`'s window, to that device or to the host.
    fn prefetch(
        &self,
        region: &Region,
        device: Device,
        runs: &[Span],
        to: Location,
        after: &[Fence],
    ) -> Started {
        if runs.is_empty() {
            return Ok(None);
        }
        let link = &self.links[device.0];
        let lane = if to == Location::Host { &link.outward } else { &link.inward };
        let extents: Vec<_> = runs.iter().map(|run| region.extent(device, *run)).collect();
        let fence =
            lane.run(after, |stream| self.calls.prefetch(&extents, self.place(to), stream))?;
        for part in runs.iter().flat_map(|run| run.split(self.page_bytes)) {
            // A whole page of the one shared allocation leaves wherever it was.
            let whole = part.len() == self.page_bytes;
            self.note(region, part, |told| {
                told.sent = match to {
                    Location::Host if whole && !told.duplicates() => {
                        told.sent.without(device.into())
                    }
                    Location::Host => told.sent,
                    _ if whole && region.home.is_none() && !told.duplicates() => {
                        Locations::only(to)
                    }
                    _ => told.sent.with(to),
                };
            });
        }
        Ok(fence)
    }

    /// Lets the driver drop whole pages of `device`'s window. Gives `None` if it cannot.
    fn discard(&self, region: &Region, device: Device, span: Span, after: &[Fence]) -> Started {
        let extent = region.extent(device, span);
        if !self.concurrent || !self.calls.can_discard(extent.0) {
            return Ok(None);
        }
        let mut dropped = false;
        // The next copy into a window of its own is ordered by the stream alone.
        let (own, link) = (region.home.is_some(), &self.links[device.0]);
        let lane = if own { &link.inward } else { &link.outward };
        let fence = lane.run(after, |stream| {
            // SAFETY: the engine zeroes or fills these pages before their next use, ordered after this.
            unsafe { self.calls.discard(extent, stream) }.map(|done| dropped = done)
        })?;
        if dropped {
            self.note(region, span, |told| {
                told.sent = if own {
                    told.sent.without(device.into()).without(Location::Host)
                } else {
                    Locations::NONE
                };
            });
        }
        Ok(fence.filter(|_| dropped))
    }

    pub(super) fn note(&self, region: &Region, span: Span, change: impl FnMut(&mut Told)) {
        region.notes.lock().edit(span, self.page_bytes, change);
    }

    pub(super) fn runs(
        &self,
        region: &Region,
        span: Span,
        wanted: impl Fn(Told) -> bool,
    ) -> Vec<Span> {
        region.notes.lock().runs(span, self.page_bytes, wanted)
    }
}
