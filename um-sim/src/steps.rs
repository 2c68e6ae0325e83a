//! Executes the engine's steps, each to its end before the next.
//!
//! Copies touch aliases only, so they never fault, and they hold no lock. A step is *racing* when
//! it may have overtaken a kernel (see [`progress`](crate::progress)). It then closes a page's
//! windows before it copies, which would lose writes, and leaves new mappings closed, since opening
//! before filling would tear reads. A kernel that still needs the page faults, and the engine
//! grants it again.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::{ptr, slice};

use um_core::backend::{Backing, Fence, Span, Step};
use um_core::{Access, Device, Error, ErrorKind, Location, Result};

use crate::access::Grant;
use crate::backend::Machine;
use crate::region::{HostSide, Region};
use crate::store::Memory;
use crate::sys::{self, Protection};

impl Machine {
    pub(crate) fn execute(&self, step: &Step, after: &[Fence]) -> Result<Option<Fence>> {
        let racing = self.progress.before_step(after)?;
        match *step {
            Step::Map { device, span, ref backing } => self.map(device, span, backing, racing)?,
            Step::Unmap { device, span, .. } => {
                let window = self.region(span)?.window(self.check(device)?, span);
                self.access.lock().set_aside(window)?;
            }
            Step::Copy { span, from, to } => return self.copy(span, from, to, racing),
            Step::Zero { span, at } => self.zero(span, at, racing)?,
            Step::Regrant { device, span, writable } => self.regrant(device, span, writable)?,
            Step::Expose { span, backing, to, writable } => {
                let region = self.region(span)?;
                let memory = self.memory(&region, span, backing)?;
                if writable {
                    self.close_windows(&region, span, Some(memory))?;
                }
                let protection = Protection::open(writable);
                let grant = Grant { memory, users: Some(to), protection, withheld: false };
                self.has_exposed.store(true, SeqCst);
                self.access.lock().grant(&[(region.unified(span).start, grant)])?;
            }
            Step::Conceal { span } => {
                let unified = self.region(span)?.unified(span);
                self.access.lock().revoke(unified)?;
            }
            Step::Packing(_) | Step::Discard { .. } | Step::Disk(_) => {}
            Step::DestroyFrame(frame) => self.frames(frame).destroy(frame)?,
            Step::ReleaseHost(span) => self.decommit(span)?,
        }
        Ok(None)
    }

    pub(crate) fn decommit(&self, span: Span) -> Result<()> {
        self.region(span)?.host_memory(span)?.discard(span.len() as usize)
    }

    fn pages(&self, span: Span) -> impl Iterator<Item = Span> + use<> {
        span.split(self.layout.page as u64)
    }

    fn memory(&self, region: &Region, page: Span, backing: Backing) -> Result<Memory> {
        match backing {
            Backing::Host => region.host_memory(page),
            Backing::Frame(frame) => self.frames(frame).get(frame),
        }
    }

    fn map(&self, device: Device, span: Span, backing: &[Backing], racing: bool) -> Result<()> {
        let (region, device) = (self.region(span)?, self.check(device)?);
        for backing in backing {
            if let Backing::Frame(frame) = *backing {
                self.frames(frame).prepare(frame)?;
            }
        }
        let mut access = self.access.lock();
        let mut grants = Vec::with_capacity(backing.len());
        for (page, backing) in self.pages(span).zip(backing) {
            let address = region.window(device, page).start;
            let memory = self.memory(&region, page, *backing)?;
            let protection = Protection::Write;
            grants.push((address, Grant { memory, users: None, protection, withheld: racing }));
        }
        access.grant(&grants)
    }

    /// The start of the window page that holds `piece`.
    fn window_page(&self, region: &Region, device: Device, piece: Span) -> usize {
        region.window(device, piece).start - piece.offset() as usize % self.layout.page
    }

    /// The window's addresses for a lease's ranges, from the start of each one's first page.
    pub(crate) fn leased(&self, device: Device, ranges: &[(Span, Access)]) -> Vec<Range<usize>> {
        let pages = |&(span, _): &(Span, Access)| {
            let region = self.region(span).ok().filter(|_| !span.is_empty())?;
            Some(self.window_page(&region, device, span)..region.window(device, span).end)
        };
        ranges.iter().filter_map(pages).collect()
    }

    fn window_grant(&self, region: &Region, device: Device, piece: Span) -> Result<(usize, Grant)> {
        let page = self.window_page(region, self.check(device)?, piece);
        let grant = self.access.lock().grant_at(page);
        Ok((page, grant.ok_or_else(|| Error::invalid(format!("{device} has no {piece:?}")))?))
    }

    /// The address for steps to use for `piece`, which lies within one page.
    fn alias(&self, region: &Region, piece: Span, at: Location) -> Result<*mut u8> {
        let offset = piece.offset() as usize;
        let address = match at {
            Location::Host => region.host_address() + offset,
            Location::Device(device) => {
                self.window_grant(region, device, piece)?.1.memory.alias + offset % self.layout.page
            }
        };
        Ok(address as *mut u8)
    }

    pub(crate) fn writable_alias(
        &self,
        region: &Region,
        piece: Span,
        at: Location,
    ) -> Result<*mut u8> {
        if at == Location::Host && matches!(region.host, HostSide::File(..)) {
            return Err(Error::new(ErrorKind::ReadOnly, "a buffer's file is never written"));
        }
        self.alias(region, piece, at)
    }

    /// Closes the pages of `span` in every window, unless they show the memory to `keep`.
    pub(crate) fn close_windows(
        &self,
        region: &Region,
        span: Span,
        keep: Option<Memory>,
    ) -> Result<()> {
        let mut access = self.access.lock();
        for piece in self.pages(span) {
            for device in (0..self.layout.devices).map(Device) {
                let page = self.window_page(region, device, piece);
                if access.grant_at(page).is_some_and(|grant| Some(grant.memory) != keep) {
                    access.withhold(page)?;
                }
            }
        }
        Ok(())
    }

    fn regrant(&self, device: Device, span: Span, writable: bool) -> Result<()> {
        let region = self.region(span)?;
        let (page, grant) = self.window_grant(&region, device, span)?;
        if writable {
            // The other copies are about to go stale, and queued kernels may hold leases on them.
            self.close_windows(&region, span, Some(grant.memory))?;
        }
        let protection = Protection::open(writable);
        self.access.lock().grant(&[(page, Grant { protection, withheld: false, ..grant })])
    }

    fn copy(
        &self,
        span: Span,
        from: Location,
        to: Location,
        racing: bool,
    ) -> Result<Option<Fence>> {
        let region = self.region(span)?;
        let mut failure = None;
        for piece in self.pages(region.on_host(span)) {
            let bytes = piece.len() as usize;
            let source = self.alias(&region, piece, from)?;
            let target = self.writable_alias(&region, piece, to)?;
            if racing {
                self.close_windows(&region, piece, None)?;
            }
            if let (HostSide::File(file, _), Location::Host) = (&region.host, from) {
                // SAFETY: the piece lies within a frame's alias, and the engine lets nobody use
                // these bytes until the step is done.
                let target = unsafe { slice::from_raw_parts_mut(target, bytes) };
                if let Err(error) = file.read(piece.offset(), target) {
                    // The frame must not go on showing its last owner's bytes.
                    target.fill(0);
                    failure.get_or_insert(error);
                }
            } else if source != target {
                if to == Location::Host && matches!(region.host, HostSide::Pages(_)) {
                    sys::prepare(target as usize, bytes);
                }
                // SAFETY: the piece lies within both memories, which are distinct and stay mapped
                // while we hold the region and the turn to execute.
                unsafe { ptr::copy_nonoverlapping(source, target, bytes) };
            }
        }
        Ok(failure.map(Fence::failed))
    }

    fn zero(&self, span: Span, at: Location, racing: bool) -> Result<()> {
        let region = self.region(span)?;
        if racing {
            self.close_windows(&region, span, None)?;
        }
        let large = span.len() as usize >= self.layout.page.min(64 << 10);
        if let (HostSide::Pages(_), Location::Host, true) = (&region.host, at, large) {
            // A hole reads as zero, and costs no memory until it is touched.
            return region.host_memory(span)?.discard(span.len() as usize);
        }
        for piece in self.pages(if at == Location::Host { region.on_host(span) } else { span }) {
            let target = self.writable_alias(&region, piece, at)?;
            // SAFETY: as for a copy.
            unsafe { ptr::write_bytes(target, 0, piece.len() as usize) };
        }
        Ok(())
    }
}
