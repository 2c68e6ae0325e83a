//! Carrying out the engine's steps. Nothing here waits for the device on the usual path: work is
//! queued on a device's inward or outward streams, behind the fences that it must follow.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::smallvec;
use um_core::backend::{Backing, Fence, Frame, Span, Step};
use um_core::{Device, Error, ErrorKind, Location, Result};

use super::window::Windows;
use super::{CudaBackend, HostSide, Region};
use crate::driver::cu;
use crate::home::zero_host;
use crate::profile::Profiled;

impl Region {
    pub(super) fn window(&self, device: Device, span: Span) -> u64 {
        self.windows[device.0].base + span.offset()
    }

    pub(super) fn addresses(&self, device: Device, span: Span) -> Range<u64> {
        self.window(device, span)..self.window(device, span) + span.len()
    }
}

fn is_lazy(windows: &Windows, first: u64, backing: &[Backing]) -> bool {
    windows.lazy.contains(&first) && !backing.contains(&Backing::Host)
}

impl CudaBackend {
    pub(super) fn run(&self, step: &Step, after: &[Fence]) -> Result<Option<Fence>> {
        match *step {
            Step::Map { device, span, ref backing } => {
                let _range = Profiled::new(format_args!("um map"));
                self.map(device, span, backing, after).map(|()| None)
            }
            Step::Unmap { device, span, .. } => {
                let addresses = self.region(span)?.addresses(device, span);
                let windows = &self.links[device.0].windows;
                windows.lock_beside().retire(addresses.clone(), after);
                // For debugging: a kernel that strays onto an evicted page then faults.
                if self.synchronous {
                    let _current = self.gpus.get(device).context.enter()?;
                    windows.lock_at(&addresses).unmap_range(addresses.clone())?;
                }
                Ok(None)
            }
            Step::Copy { span, from, to } => {
                let _range = Profiled::new(format_args!("um copy to {to}"));
                let fence = self.copy(span, from, to, after)?;
                if let Location::Device(device) = to {
                    // Only now: a copy that is tried again must follow what its first try queued.
                    self.links[device.0].copies_in.fetch_add(1, Relaxed);
                }
                Ok(fence)
            }
            Step::Zero { span, at } => {
                let _range = Profiled::new(format_args!("um zero"));
                self.zero(span, at, after)
            }
            Step::DestroyFrame(frame) => self.destroy_frame(frame, after).map(|()| None),
            Step::Discard { .. }
            | Step::Packing(_)
            | Step::Regrant { .. }
            | Step::Expose { .. }
            | Step::Conceal { .. }
            | Step::Disk(_)
            | Step::ReleaseHost(_) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the cuda back end has no {step:?}"),
            )),
        }
    }

    /// Whether the step makes no mapping call and waits for nothing.
    pub(super) fn only_queues(&self, step: &Step) -> Result<bool> {
        Ok(match *step {
            Step::Map { device, span, ref backing } => {
                let region = self.region(span)?;
                let memories = self.memories(&region, span, backing)?;
                let windows = self.links[device.0].windows.try_lock_beside();
                let first = region.window(device, span);
                windows.is_some_and(|windows| {
                    is_lazy(&windows, first, backing) || windows.has(first, &memories)
                })
            }
            Step::Unmap { .. } => !self.synchronous,
            Step::Packing(_) => true,
            Step::Copy { span, .. } => match &self.region(span)?.host {
                HostSide::Pages(_) => true,
                HostSide::Outer(home) => home.is_registered(),
            },
            _ => false,
        })
    }

    /// The handle of each page's memory.
    fn memories(&self, region: &Region, span: Span, backing: &[Backing]) -> Result<Vec<u64>> {
        let handle = |(backing, page): (&Backing, Span)| match (backing, &region.host) {
            (Backing::Frame(frame), _) => self.frames.lock().get(&frame.id).map(|memory| memory.0),
            (Backing::Host, HostSide::Pages(_)) => self.host.handle(page),
            (Backing::Host, HostSide::Outer(_)) => None,
        };
        let memories: Option<_> =
            backing.iter().zip(span.split(self.page_bytes)).map(handle).collect();
        memories.ok_or_else(|| Error::invalid(format!("{span:?} has no memory to map")))
    }

    fn map(&self, device: Device, span: Span, backing: &[Backing], after: &[Fence]) -> Result<()> {
        let (region, link) = (self.region(span)?, &self.links[device.0]);
        let memories = self.memories(&region, span, backing)?;
        let _current = link.outward.context.enter()?;
        let (addresses, windows) = (region.addresses(device, span), &link.windows);
        if is_lazy(&windows.lock_beside(), addresses.start, backing) {
            windows.lock_beside().defer(addresses.start, &memories);
            windows.wake();
        } else {
            windows.lock_at(&addresses).map(addresses.start, &memories)?;
        }
        link.inward.iter().try_for_each(|lane| lane.follow(after))
    }

    fn copy(
        &self,
        span: Span,
        from: Location,
        to: Location,
        after: &[Fence],
    ) -> Result<Option<Fence>> {
        let region = self.region(span)?;
        let (offset, bytes) = (span.offset(), span.len());
        let lane = match (from, to) {
            (_, Location::Device(to)) => self.links[to.0].next_inward(),
            (Location::Device(from), _) => &self.links[from.0].outward,
            _ => return Err(Error::invalid("a copy has a device at one end")),
        };
        let parts = match (&region.host, from, to) {
            (HostSide::Outer(home), Location::Host, Location::Device(to)) => {
                // SAFETY: the engine has mapped the device's side, and `after` has every earlier user.
                return unsafe {
                    home.copy_in(offset, region.window(to, span), bytes, lane, after)
                };
            }
            (HostSide::Outer(home), Location::Device(from), Location::Host) => {
                // SAFETY: as above.
                return unsafe {
                    home.copy_out(region.window(from, span), offset, bytes, lane, after)
                };
            }
            (_, Location::Device(_), Location::Device(_)) => smallvec![(span, 0)],
            _ => self.host.parts(span)?,
        };
        lane.run(after, |stream| {
            let first = region.window(Device(0), span);
            let longest = self.links[0].windows.lock_beside().longest_copy(first);
            let mut pieces = parts.into_iter().flat_map(|(part, on_host)| {
                part.split(longest).map(move |piece| (piece, on_host + (piece.start - part.start)))
            });
            pieces.try_for_each(|(part, on_host)| {
                let [to, from] = [to, from].map(|at| match at {
                    Location::Host => Ok(on_host),
                    Location::Device(device) => self.links[device.0]
                        .windows
                        .lock_beside()
                        .reach(region.window(device, part)),
                });
                let (to, from) = (to?, from?);
                // SAFETY: as above, and the host's side is the slot that the page has.
                unsafe { cu!(cuMemcpyAsync(to, from, part.len() as usize, stream)) }
            })
        })
    }

    fn zero(&self, span: Span, at: Location, after: &[Fence]) -> Result<Option<Fence>> {
        let region = self.region(span)?;
        let Location::Device(device) = at else {
            after.iter().try_for_each(|fence| fence.wait())?;
            let parts = match &region.host {
                HostSide::Pages(_) => self.host.parts(span)?,
                HostSide::Outer(home) => smallvec![(span, home.address + span.offset())],
            };
            for (part, address) in parts {
                // SAFETY: this is the host side of the bytes, and their last users have ended.
                unsafe { zero_host(address, part.len()) };
            }
            return Ok(None);
        };
        let (link, first) = (&self.links[device.0], region.window(device, span));
        link.next_inward().run(after, |stream| {
            let mut windows = link.windows.lock_beside();
            span.split(windows.longest_copy(first)).try_for_each(|part| {
                let address = windows.reach(region.window(device, part))?;
                // SAFETY: the engine has mapped the bytes, and `after` has every earlier user.
                unsafe { cu!(cuMemsetD8Async(address, 0, part.len() as usize, stream)) }
            })
        })
    }

    fn destroy_frame(&self, frame: Frame, after: &[Fence]) -> Result<()> {
        let Some(handle) = self.frames.lock().get(&frame.id).map(|memory| memory.0) else {
            return Ok(());
        };
        let link = &self.links[frame.device.0];
        let _current = link.outward.context.enter()?;
        after.iter().try_for_each(|fence| fence.wait())?;
        link.windows.lock().unmap_memory(handle)?;
        let mut frames = self.frames.lock();
        frames.remove(&frame.id).map_or(Ok(()), |memory| {
            memory.release().map_err(|(memory, error)| {
                frames.insert(frame.id, memory);
                error
            })
        })
    }
}
