//! The `cuda-managed` back end: each region is one `cuMemAllocManaged` allocation.
//!
//! The driver keeps that memory coherent, so for ordinary buffers the engine's copies are only
//! prefetches, and frames are only counted. A file or adopted memory gets a managed window for each
//! device, which real copies fill.

mod advice;
mod calls;
mod region;
mod steps;
mod turns;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cudarc::driver::sys::CUdevice_attribute::*;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use um_core::backend::{
    Addresses, Backend, Capabilities, DriverPaging, Fence, Frame, Home, RegionId, Setup, Span,
    Step, Stream,
};
use um_core::{Advice, Device, Error, Result};

pub use self::advice::{RangeAttributes, range_attributes};
use self::calls::Calls;
use self::region::{Region, Window};
use crate::context::Gpus;
use crate::driver::{self, unavailable};
use crate::home::Homes;
use crate::stream::{Lane, UserStream};

/// The largest CPU page, so that the driver's rounding never reaches into another of our pages.
const MIN_PAGE_BYTES: u64 = 64 << 10;
const BEST_PAGE_BYTES: u64 = 16 << 20;
/// Untouched managed memory costs nothing where the driver pages on demand.
const ARENA_BYTES: u64 = 256 << 20;
/// Elsewhere all of it is taken from the card at once.
const BASIC_ARENA_BYTES: u64 = 16 << 20;

/// The `cuda-managed` back end.
pub struct ManagedBackend {
    regions: Mutex<FxHashMap<RegionId, Arc<Region>>>,
    links: Vec<Link>,
    homes: Option<Homes>,
    calls: Calls,
    page_bytes: u64,
    /// Whether every device has concurrent managed access, and so takes hints.
    concurrent: bool,
    peers: bool,
    ignored_hints: AtomicU64,
    pub(crate) gpus: Gpus,
}

/// A device's stream for each direction.
struct Link {
    inward: Arc<Lane>,
    outward: Arc<Lane>,
}

impl ManagedBackend {
    /// Starts the driver and opens the devices with these CUDA ordinals. It allocates nothing.
    pub fn new(ordinals: &[usize]) -> Result<Self> {
        if um_core::host::forbids_managed_memory() {
            return Err(unavailable(
                "UM_NO_MANAGED is set, which forbids managed memory here; choose the cuda back \
                 end, or unset it",
            ));
        }
        let calls = Calls::find(driver::load()?)?;
        let gpus = Gpus::open(ordinals)?;
        let mut concurrent = true;
        for gpu in &gpus.all {
            if gpu.attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)? == 0 {
                let ordinal = gpu.ordinal;
                return Err(unavailable(format!("CUDA device {ordinal} has no managed memory")));
            }
            concurrent &= gpu.attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)? != 0;
        }
        Ok(Self {
            regions: Mutex::default(),
            links: Vec::new(),
            homes: None,
            calls,
            page_bytes: 0,
            concurrent,
            peers: gpus.are_peers()?,
            ignored_hints: AtomicU64::new(0),
            gpus,
        })
    }

    fn region(&self, span: Span) -> Result<Arc<Region>> {
        let region = self.regions.lock().get(&span.region()).cloned();
        region
            .filter(|region| span.offset() + span.len() <= region.bytes)
            .ok_or_else(|| Error::invalid(format!("{span:?} is in no region")))
    }

    fn window(&self, device: Device, bytes: u64) -> Result<Window> {
        Window::new(&self.gpus.get(device).context, bytes, self.concurrent)
    }

    /// Waits for our own streams, whose hints no lease need have waited for.
    fn finish_hints(&self) {
        for lane in self.links.iter().flat_map(|link| [&link.inward, &link.outward]) {
            // A second failure means a lost context, which runs nothing more.
            let _ = lane.synchronize().or_else(|_| lane.context.synchronize());
        }
    }
}

// SAFETY: a managed allocation is valid for the host and for kernels until its region is released.
// It holds one copy, so copies within it have nothing to do; zeroing and the copies of files and
// adopted memory are real, and queued behind their fences. Where the host may not touch it while
// kernels run, `begin_view` attaches it to the host first.
unsafe impl Backend for ManagedBackend {
    fn name(&self) -> &'static str {
        "cuda-managed"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            devices: self.gpus.all.len(),
            min_page_bytes: MIN_PAGE_BYTES,
            best_page_bytes: BEST_PAGE_BYTES,
            min_frames: 2,
            max_frames: 1 << 20,
            arena_bytes: if self.concurrent { ARENA_BYTES } else { BASIC_ARENA_BYTES },
            in_place: true,
            peer_copies: self.peers,
            faults: false,
            coherent: true,
            concurrent: self.concurrent,
        }
    }

    fn default_budget(&self, device: Device) -> Result<u64> {
        self.gpus.get(device).default_budget()
    }

    fn start(&mut self, setup: Setup) -> Result<()> {
        self.page_bytes = setup.page_bytes;
        self.homes = Some(Homes::new(&self.gpus.get(Device(0)).context, &setup.pinned));
        for gpu in &self.gpus.all {
            let (inward, outward) = (Lane::new(&gpu.context)?, Lane::new(&gpu.context)?);
            self.links.push(Link { inward, outward });
        }
        Ok(())
    }

    fn check_process(&self) -> Result<()> {
        self.gpus.opener.check()
    }

    fn reserve(&self, id: RegionId, len: u64, home: Home) -> Result<Addresses> {
        let homes = self.homes.as_ref().ok_or_else(|| Error::invalid("it has not started"))?;
        let bytes = len.next_multiple_of(self.page_bytes);
        let home = match home {
            Home::Pages => None,
            Home::File(file) => Some(homes.file(file, len)?),
            Home::Adopted(address) => Some(homes.adopted(address as u64, len)?),
        };
        let count = if home.is_some() { self.links.len() } else { 1 };
        let windows = (0..count).map(|n| self.window(Device(n), bytes)).collect::<Result<_>>()?;
        let region = Region::new(bytes, windows, home);

        let start = |device| region.address(Device(device), id.span(0, 0));
        let addresses = Addresses {
            windows: (0..self.links.len()).map(start).collect(),
            host: region.home.as_ref().map_or(start(0), |home| home.address),
            unified: region.home.is_none().then(|| start(0)),
        };
        self.regions.lock().insert(id, Arc::new(region));
        Ok(addresses)
    }

    fn release(&self, id: RegionId) {
        let region = self.regions.lock().remove(&id);
        self.finish_hints();
        drop(region);
    }

    fn create_frame(&self, _frame: Frame) -> Result<()> {
        Ok(())
    }

    fn decommit(&self, _page: Span) -> Result<()> {
        Ok(())
    }

    fn execute(&self, step: &Step, after: &[Fence]) -> Result<Option<Fence>> {
        self.run(step, after)
    }

    fn driver_paging(&self) -> Option<&dyn DriverPaging> {
        Some(self)
    }

    fn create_stream(&self, device: Device) -> Result<Stream> {
        UserStream::create(&self.gpus, device)
    }

    unsafe fn borrow_stream(&self, device: Device, handle: u64) -> Result<Stream> {
        // SAFETY: the caller vouches for the handle.
        unsafe { UserStream::borrow(&self.gpus, device, handle) }
    }

    fn accepts(&self, stream: &Stream) -> bool {
        UserStream::belongs(stream, &self.gpus)
    }

    fn synchronize(&self) -> Result<()> {
        self.gpus.synchronize()
    }
}

impl DriverPaging for ManagedBackend {
    fn advise(&self, span: Span, advice: Advice, set: bool) -> Result<bool> {
        self.pass_on(span, advice, set)
    }

    fn forget_advice(&self, buffer: Span) {
        if let Err(error) = self.withdraw(buffer) {
            tracing::warn!(%error, "a freed buffer's advice stays with its memory");
        }
    }

    fn begin_view(&self, span: Span) -> Result<()> {
        self.count_view(span, true)
    }

    fn end_view(&self, span: Span) -> Result<()> {
        self.count_view(span, false)
    }

    fn ignored_hints(&self) -> u64 {
        self.ignored_hints.load(Relaxed)
    }
}

impl Drop for ManagedBackend {
    fn drop(&mut self) {
        self.finish_hints();
    }
}
