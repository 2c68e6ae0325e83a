//! A back end over plain allocations, which needs no system call and so runs under Miri.
//!
//! A window is an allocation of its own, and every step and copy happens at once.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use um_core::backend::{
    Addresses, Backend, Block, Capabilities, Fence, Frame, Home, Queue, RegionId, Setup, Signal,
    Span, Step, Stream,
};
use um_core::{Device, Location, Result};

pub const PAGE: u64 = 256;

/// Uninitialised, so that Miri sees any read of bytes that the engine has not made valid.
struct Memory(u64, Layout);

impl Memory {
    fn new(bytes: u64) -> Self {
        let layout = Layout::from_size_align(bytes as usize, PAGE as usize).unwrap();
        // SAFETY: regions are never empty.
        Self(unsafe { alloc(layout) } as u64, layout)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.0 as *mut u8, self.1) }
    }
}

struct Region {
    host: u64,
    window: Memory,
    _pages: Option<Memory>,
}

#[derive(Default)]
pub struct Heap(Mutex<HashMap<RegionId, Region>>);

impl Heap {
    fn at(&self, location: Location, span: Span) -> *mut u8 {
        let region = &self.0.lock().unwrap()[&span.region()];
        ((if location == Location::Host { region.host } else { region.window.0 }) + span.offset())
            as *mut u8
    }
}

// SAFETY: the allocations last until their region is released, and steps are done when they return.
unsafe impl Backend for Heap {
    fn name(&self) -> &'static str {
        "heap"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            devices: 1,
            min_page_bytes: PAGE,
            best_page_bytes: PAGE,
            min_frames: 2,
            max_frames: 64,
            arena_bytes: 16 * PAGE,
            in_place: false,
            peer_copies: false,
            faults: false,
            coherent: false,
            concurrent: true,
        }
    }

    fn default_budget(&self, _device: Device) -> Result<u64> {
        Ok(8 * PAGE)
    }

    fn start(&mut self, _setup: Setup) -> Result<()> {
        Ok(())
    }

    fn reserve(&self, id: RegionId, bytes: u64, home: Home) -> Result<Addresses> {
        let window = Memory::new(bytes.next_multiple_of(PAGE));
        let (host, pages) = match home {
            Home::Adopted(address) => (address as u64, None),
            _ => {
                let pages = Memory::new(bytes.next_multiple_of(PAGE));
                (pages.0, Some(pages))
            }
        };
        let addresses = Addresses { windows: vec![window.0], host, unified: None };
        self.0.lock().unwrap().insert(id, Region { host, window, _pages: pages });
        Ok(addresses)
    }

    fn release(&self, id: RegionId) {
        self.0.lock().unwrap().remove(&id);
    }

    fn create_frame(&self, _frame: Frame) -> Result<()> {
        Ok(())
    }

    fn decommit(&self, _page: Span) -> Result<()> {
        Ok(())
    }

    fn execute(&self, step: &Step, _after: &[Fence]) -> Result<Option<Fence>> {
        // SAFETY: the engine's spans lie in their regions, and nobody else is using them.
        unsafe {
            match *step {
                Step::Copy { span, from, to } => {
                    self.at(to, span)
                        .copy_from_nonoverlapping(self.at(from, span), span.len() as usize);
                }
                Step::Zero { span, at } => self.at(at, span).write_bytes(0, span.len() as usize),
                Step::Unmap { device, span, .. } => {
                    self.at(device.into(), span).write_bytes(0xA5, span.len() as usize)
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn create_stream(&self, _device: Device) -> Result<Stream> {
        Ok(Stream::from_queue(Arc::new(Immediate(Fence::new_lane()))))
    }

    unsafe fn borrow_stream(&self, device: Device, _handle: u64) -> Result<Stream> {
        self.create_stream(device)
    }

    fn accepts(&self, stream: &Stream) -> bool {
        stream.downcast::<Immediate>().is_some()
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

/// A stream whose work is done by the calling thread, and the fence of such a stream.
struct Immediate(u64);

// SAFETY: its work has ended by the time that any call on it returns.
unsafe impl Queue for Immediate {
    fn device(&self) -> Device {
        Device(0)
    }

    fn handle(&self) -> u64 {
        0
    }

    fn lane(&self) -> u64 {
        self.0
    }

    fn record(&self) -> Result<Fence> {
        Ok(Fence::new(Arc::new(Immediate(self.0))))
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        fence.wait()
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn copy(&self, blocks: &[Block]) -> Result<()> {
        for (block, row) in
            blocks.iter().flat_map(|block| (0..block.rows).map(move |row| (block, row)))
        {
            let (to, from) = (block.to + row * block.to_pitch, block.from + row * block.from_pitch);
            // SAFETY: the caller has leased both rows.
            unsafe {
                (to as *mut u8).copy_from_nonoverlapping(from as *const u8, block.width as usize)
            };
        }
        Ok(())
    }
}

impl Signal for Immediate {
    fn lane(&self) -> u64 {
        self.0
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn has_passed(&self) -> bool {
        true
    }
}
