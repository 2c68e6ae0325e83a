//! The `cuda` back end: reserved addresses, with plain device frames and pinned host pages mapped
//! into them. It allocates no managed memory.

mod host;
mod mapper;
mod memory;
mod packing;
mod slot;
mod steps;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::CUdevice_attribute::*;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use um_core::backend::{
    Addresses, Backend, Capabilities, Fence, Frame, Home, HostSlots, Packer, RegionId, Setup, Span,
    Step, Stream,
};
use um_core::{Device, Error, ErrorKind, Result};

use self::host::HostPages;
use self::mapper::Mapper;
use self::memory::{Memory, Reservation, Rights, granularity, on_device, on_node};
use self::packing::Codec;
use self::slot::{Gallery, Maker};
use self::window::Windows;
use crate::context::{Current, Gpus};
use crate::driver::{twice, unavailable};
use crate::home::{Homes, OuterHome};
use crate::stream::{Lane, UserStream};

/// Larger pages waste more of the budget on frames in flight, and smaller ones more time on remapping.
const BEST_PAGE_BYTES: u64 = 16 << 20;
const ARENA_BYTES: u64 = 64 << 30;

/// The `cuda` back end.
pub struct CudaBackend {
    regions: Mutex<FxHashMap<RegionId, Arc<Region>>>,
    frames: Mutex<FxHashMap<u32, Memory>>,
    host: HostPages,
    links: Vec<Link>,
    homes: Option<Homes>,
    codec: Option<Codec>,
    page_bytes: u64,
    synchronous: bool,
    granularity: u64,
    /// The NUMA node nearest the first device, if the driver can allocate host memory that maps.
    host_node: Option<i32>,
    peers: bool,
    pub(crate) gpus: Gpus,
}

/// What each device has.
struct Link {
    /// Copies take these in turn, so that each covers the pause between two copies of the other.
    inward: [Arc<Lane>; 2],
    copies_in: AtomicUsize,
    outward: Arc<Lane>,
    windows: Arc<Mapper>,
}

impl Link {
    fn next_inward(&self) -> &Arc<Lane> {
        &self.inward[self.copies_in.load(Relaxed) % 2]
    }
}

struct Region {
    bytes: u64,
    host: HostSide,
    windows: Vec<Reservation>,
}

enum HostSide {
    Pages(Gallery),
    Outer(OuterHome),
}

impl HostSide {
    fn address(&self) -> u64 {
        match self {
            Self::Pages(pages) => pages.address(),
            Self::Outer(home) => home.address,
        }
    }
}

impl CudaBackend {
    /// Starts the driver and opens the devices with these CUDA ordinals.
    pub fn new(ordinals: &[usize]) -> Result<Self> {
        let gpus = Gpus::open(ordinals)?;
        let first = gpus.all.first().ok_or_else(|| Error::invalid("a manager needs a device"))?;
        let _current = first.context.enter()?;
        let mut unit = 4096;
        for gpu in &gpus.all {
            if gpu.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? == 0 {
                return Err(unavailable(format!(
                    "CUDA device {} has no virtual memory management, which the cuda back end \
                     needs; choose the cuda-managed back end instead",
                    gpu.ordinal
                )));
            }
            unit = unit.max(granularity(on_device(gpu.ordinal))?);
        }
        // The attribute for this came later than the feature, so the test is to try it.
        let node = first.attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID).unwrap_or(0).max(0);
        let probe = || {
            granularity(on_node(node)).and_then(|bytes| Memory::host(bytes, node).map(|_| bytes))
        };
        let host_unit = probe()
            .or_else(|_| probe())
            .inspect_err(|error| tracing::info!(%error, "host memory cannot be mapped in place"))
            .ok();
        Ok(Self {
            regions: Mutex::default(),
            frames: Mutex::default(),
            host: HostPages::default(),
            links: Vec::new(),
            homes: None,
            codec: None,
            page_bytes: 0,
            synchronous: false,
            granularity: unit.max(host_unit.unwrap_or(0)).next_power_of_two(),
            host_node: host_unit.map(|_| node),
            peers: gpus.are_peers()?,
            gpus,
        })
    }

    fn enter(&self) -> Result<Current> {
        self.gpus.get(Device(0)).context.enter()
    }

    fn region(&self, span: Span) -> Result<Arc<Region>> {
        let region = self.regions.lock().get(&span.region()).cloned();
        region
            .filter(|region| span.offset() + span.len() <= region.bytes)
            .ok_or_else(|| Error::invalid(format!("{span:?} is in no region")))
    }
}

// SAFETY: windows and host addresses are reservations that only this back end maps into, and they
// last until their region is released. Each step's effect is queued behind its fences.
unsafe impl Backend for CudaBackend {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            devices: self.gpus.all.len(),
            min_page_bytes: self.granularity,
            best_page_bytes: BEST_PAGE_BYTES,
            min_frames: 2,
            max_frames: 1 << 20,
            arena_bytes: um_core::host::arena_bytes(ARENA_BYTES, self.gpus.all.len()),
            in_place: self.host_node.is_some(),
            peer_copies: self.peers,
            faults: false,
            coherent: false,
            concurrent: true,
        }
    }

    fn default_budget(&self, device: Device) -> Result<u64> {
        self.gpus.get(device).default_budget()
    }

    fn start(&mut self, setup: Setup) -> Result<()> {
        (self.page_bytes, self.synchronous) = (setup.page_bytes, setup.synchronous);
        self.homes = Some(Homes::new(&self.gpus.get(Device(0)).context, &setup.pinned));
        let devices = self.gpus.all.iter().map(|gpu| on_device(gpu.ordinal));
        let driver = self.host_node.map(|node| (node, Rights::new(devices.chain([on_node(node)]))));
        self.host = HostPages::new(Maker::new(setup.page_bytes, driver));
        for gpu in &self.gpus.all {
            // Peers copy from each other's windows.
            let users =
                self.gpus.all.iter().filter(|user| self.peers || user.ordinal == gpu.ordinal);
            let rights = Rights::new(users.map(|user| on_device(user.ordinal)));
            self.links.push(Link {
                inward: [Lane::new(&gpu.context)?, Lane::new(&gpu.context)?],
                copies_in: AtomicUsize::new(0),
                outward: Lane::new(&gpu.context)?,
                windows: Mapper::new(Windows::new(setup.page_bytes, rights)),
            });
        }
        Ok(())
    }

    fn start_packing(&mut self) -> Result<()> {
        self.codec = Some(Codec::load(self.gpus.get(Device(0)))?);
        Ok(())
    }

    fn packer(&self) -> Option<&dyn Packer> {
        Some(self)
    }

    fn check_process(&self) -> Result<()> {
        self.gpus.opener.check()
    }

    fn reserve(&self, id: RegionId, len: u64, home: Home) -> Result<Addresses> {
        let _current = self.enter()?;
        let bytes = len.next_multiple_of(self.page_bytes);
        let homes =
            self.homes.as_ref().ok_or_else(|| Error::invalid("the back end has not started"))?;
        let windows: Vec<Reservation> = self
            .links
            .iter()
            .map(|_| Reservation::new(bytes, self.page_bytes))
            .collect::<Result<_>>()?;
        let host = match home {
            Home::Pages => HostSide::Pages(self.host.maker.gallery(bytes)?),
            Home::File(file) => HostSide::Outer(homes.file(file, len)?),
            Home::Adopted(address) => HostSide::Outer(homes.adopted(address as u64, len)?),
        };
        let addresses = Addresses {
            windows: windows.iter().map(|window| window.base).collect(),
            host: host.address(),
            unified: None,
        };
        self.regions.lock().insert(id, Arc::new(Region { bytes, host, windows }));
        Ok(addresses)
    }

    fn release(&self, id: RegionId) {
        let Some(region) = self.regions.lock().remove(&id) else { return };
        let _current = self.enter();
        let mut unmapped = twice(|| self.host.forget(id)).is_ok();
        for (link, window) in self.links.iter().zip(&region.windows) {
            let _current = link.outward.context.enter();
            let addresses = window.base..window.base + region.bytes;
            if link.windows.lock_beside().lazy == addresses {
                link.windows.stop();
            }
            let mut windows = link.windows.lock_at(&addresses);
            // The region's users have ended, and a wait for them could only fail.
            windows.retire(addresses.clone(), &[]);
            if windows.lazy == addresses {
                windows.lazy = 0..0;
            }
            unmapped &= twice(|| windows.unmap_range(addresses.clone())).is_ok();
        }
        if unmapped {
            drop(region);
        } else if let Some(Region { host, windows, .. }) = Arc::into_inner(region) {
            // Addresses that still have mappings must never be handed out again.
            std::mem::forget(windows);
            if matches!(host, HostSide::Pages(_)) {
                std::mem::forget(host);
            }
        }
    }

    fn create_frame(&self, frame: Frame) -> Result<()> {
        let gpu = self.gpus.get(frame.device);
        let _current = gpu.context.enter()?;
        let memory = match (frame.staged, self.host_node) {
            (false, _) => Memory::new(self.page_bytes, on_device(gpu.ordinal))?,
            (true, Some(node)) => Memory::host(self.page_bytes, node)?,
            (true, None) => {
                return Err(Error::new(ErrorKind::Unsupported, "frames cannot be staged"));
            }
        };
        self.frames.lock().insert(frame.id, memory);
        Ok(())
    }

    fn host_slots(&self) -> Option<&dyn HostSlots> {
        Some(self)
    }

    fn decommit(&self, page: Span) -> Result<()> {
        self.host.detach(page);
        Ok(())
    }

    fn execute(&self, step: &Step, after: &[Fence]) -> Result<Option<Fence>> {
        self.run(step, after)
    }

    fn is_quick(&self, step: &Step) -> bool {
        self.only_queues(step).unwrap_or(false)
    }

    fn map_lazily(&self, span: Span) -> Result<()> {
        self.links[0].windows.lock().lazy = self.region(span)?.addresses(Device(0), span);
        Ok(())
    }

    fn map_ahead(&self, on: bool) {
        let windows = &self.links[0].windows;
        if on { windows.start(&self.gpus.get(Device(0)).context) } else { windows.stop() }
    }

    fn revoke_access(&self, span: Span, kept: &[Span]) -> Result<()> {
        let (_current, region) = (self.enter()?, self.region(span)?);
        let kept: Vec<_> = kept.iter().map(|span| region.addresses(Device(0), *span)).collect();
        self.links[0].windows.lock().revoke(region.addresses(Device(0), span), &kept)
    }

    fn grant_access(&self, span: Span) -> Result<()> {
        let (_current, region) = (self.enter()?, self.region(span)?);
        let addresses = region.addresses(Device(0), span);
        self.links[0].windows.lock_at(&addresses).grant(addresses.clone())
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

impl Drop for CudaBackend {
    fn drop(&mut self) {
        let _current = self.enter();
        self.links.iter().for_each(|link| link.windows.stop());
        // The manager has waited for every lease, so only our own copies can be under way.
        for lane in self.codec.iter().flat_map(|codec| [&codec.packing, &codec.unpacking]) {
            let _ = twice(|| lane.synchronize());
        }
        for link in &self.links {
            for lane in link.inward.iter().chain([&link.outward]) {
                let _ = twice(|| lane.synchronize());
            }
        }
        for id in self.regions.get_mut().keys().copied().collect::<Vec<_>>() {
            self.release(id);
        }
        for link in &self.links {
            let _ = twice(|| link.windows.lock().unmap_aliases());
        }
        self.frames.get_mut().clear();
        self.host = HostPages::default();
    }
}
