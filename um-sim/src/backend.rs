//! The [`Backend`] implementation, and the state that its threads share.
//!
//! No lock here is held while waiting for a kernel or copying, so a fault can always be served.

use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use um_core::backend::{
    AWAITED_SIZES, Addresses, Backend, Capabilities, Fence, Frame, Home, MAX_DEVICES, Packer,
    RegionId, Setup, Signal, Span, Step, Stream,
};
use um_core::{Device, Error, ErrorKind, Location, Result};

use crate::access::Access;
use crate::keys::Keys;
use crate::mailbox::Mailbox;
use crate::progress::{Lane, OWN_LANE, OWN_PROGRESS, Progress};
use crate::region::{Layout, Region};
use crate::service::Service;
use crate::signal::{self, ROLE, Role};
use crate::store::{Frames, Store};
use crate::stream::SimStream;
use crate::{SimOptions, limits, sys};
use um_core::host::{self, Process};

/// The `sim` back end.
pub struct SimBackend {
    options: SimOptions,
    process: Process,
    started: Option<(Arc<Machine>, JoinHandle<()>)>,
}

/// The simulated memories and devices.
pub(crate) struct Machine {
    pub(crate) layout: Layout,
    pub(crate) keys: Option<&'static Keys>,
    pub(crate) synchronous: bool,
    pub(crate) access: Mutex<Access>,
    pub(crate) progress: Arc<Progress>,
    /// Whether the unified address has ever been used.
    pub(crate) has_exposed: AtomicBool,
    /// How many kernels are running.
    pub(crate) kernels: AtomicUsize,
    /// The packed size that each ticket names.
    pub(crate) sizes: Vec<AtomicU64>,
    regions: RwLock<Regions>,
    device_frames: Frames,
    staged_frames: Frames,
    lanes: Mutex<Vec<Arc<Lane>>>,
}

#[derive(Default)]
struct Regions {
    by_id: FxHashMap<RegionId, Arc<Region>>,
    by_address: BTreeMap<usize, RegionId>,
}

impl SimBackend {
    /// A simulator that has not started: it has no thread, memory or signal handler yet.
    pub fn new(options: SimOptions) -> Result<Self> {
        if !(1..=MAX_DEVICES).contains(&options.devices) {
            let count = options.devices;
            let message = format!("the simulator has 1 to {MAX_DEVICES} devices, not {count}");
            return Err(Error::invalid(message));
        }
        Ok(Self { options, process: Process::current(), started: None })
    }

    fn machine(&self) -> Result<&Arc<Machine>> {
        self.process.check()?;
        let machine = self.started.as_ref().map(|(machine, _)| machine);
        machine.ok_or_else(|| Error::invalid("the simulator has not been started"))
    }
}

impl Machine {
    fn new(options: &SimOptions, setup: &Setup) -> Result<Self> {
        let (page, least) = (setup.page_bytes as usize, limits::os_page());
        if !page.is_power_of_two() || page < least {
            let message = format!("the page size must be a power of two from {least}, not {page}");
            return Err(Error::invalid(message));
        }
        let keys = options.keys();
        Ok(Self {
            device_frames: Frames::new("um-device", page)?,
            staged_frames: Frames::new("um-staged", page)?,
            layout: Layout {
                page,
                devices: options.devices,
                store: Store::new("um-host")?,
                mailbox: Mailbox::open(keys.is_some()),
            },
            keys,
            synchronous: setup.synchronous,
            access: Mutex::new(Access::new(page, keys)?),
            progress: Arc::default(),
            has_exposed: AtomicBool::new(false),
            kernels: AtomicUsize::new(0),
            sizes: (0..AWAITED_SIZES).map(AtomicU64::new).collect(),
            regions: RwLock::default(),
            lanes: Mutex::default(),
        })
    }

    pub(crate) fn check(&self, device: Device) -> Result<Device> {
        match self.layout.devices {
            count if device.0 < count => Ok(device),
            count => {
                Err(Error::invalid(format!("there is no {device}: the simulator has {count}")))
            }
        }
    }

    /// The region that holds all of `span`.
    pub(crate) fn region(&self, span: Span) -> Result<Arc<Region>> {
        let regions = self.regions.read();
        let region = regions.by_id.get(&span.region()).filter(|region| region.holds(span));
        region.cloned().ok_or_else(|| Error::invalid(format!("no region holds {span:?}")))
    }

    /// For one of our addresses: the engine's, the window that it is in, and the start of its page.
    pub(crate) fn locate(&self, address: usize) -> Result<(u64, Option<Device>, usize)> {
        let regions = self.regions.read();
        let below = regions.by_address.range(..=address).next_back();
        let found = below.and_then(|(_, id)| regions.by_id.get(id)?.locate(address));
        let (inner, window) = found.ok_or_else(|| Error::invalid("it is outside every buffer"))?;
        Ok((inner, window, address - inner as usize % self.layout.page))
    }

    pub(crate) fn frames(&self, frame: Frame) -> &Frames {
        if frame.staged { &self.staged_frames } else { &self.device_frames }
    }

    pub(crate) fn new_lane(&self) -> Arc<Lane> {
        let lane = Lane::new(self.progress.clone());
        let mut lanes = self.lanes.lock();
        if lanes.len() == lanes.capacity() {
            lanes.retain(|old| Arc::strong_count(old) > 1 || old.failure.lock().is_some());
        }
        lanes.push(lane.clone());
        lane
    }

    /// Without keys, makes raw accesses by `side` to pages that are elsewhere fault.
    pub(crate) fn turn_to(&self, side: Location) {
        if self.keys.is_none() && self.has_exposed.load(SeqCst) {
            // A page left open is still the right memory, so a failure only costs exact counts.
            let _ = self.access.lock().turn_to(side);
        }
    }

    pub(crate) fn turn_to_host(&self) {
        if self.kernels.load(SeqCst) == 0 {
            self.turn_to(Location::Host);
        }
    }

    fn wait_for_streams(&self) -> Result<Vec<Arc<Lane>>> {
        let lanes = self.lanes.lock().clone();
        let ends: Vec<_> = lanes.iter().map(Lane::end).collect();
        ends.iter().try_for_each(Signal::wait)?;
        Ok(lanes)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        *self.regions.get_mut() = Regions::default();
        self.progress.clear();
        self.layout.mailbox.recycle();
    }
}

// SAFETY: a region's addresses stay reserved until it is released or the last kernel has ended.
// Steps are complete when `execute` returns, and a window page that is granted but not mapped is
// opened by its first access.
unsafe impl Backend for SimBackend {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            devices: self.options.devices,
            min_page_bytes: limits::os_page() as u64,
            best_page_bytes: sys::HUGE_PAGE as u64,
            min_frames: 16,
            max_frames: limits::frames(),
            arena_bytes: host::arena_bytes(16 << 30, self.options.devices),
            in_place: true,
            peer_copies: true,
            faults: true,
            coherent: false,
            concurrent: true,
        }
    }

    fn default_budget(&self, _device: Device) -> Result<u64> {
        Ok(limits::default_budget(self.options.devices))
    }

    fn budget_limit(&self) -> Option<u64> {
        host::total()
    }

    fn start(&mut self, setup: Setup) -> Result<()> {
        if self.started.is_some() {
            return Err(Error::invalid("the simulator has already been started"));
        }
        signal::install()?;
        let machine = Arc::new(Machine::new(&self.options, &setup)?);
        let (shared, options) = (machine.clone(), self.options.clone());
        let service = thread::Builder::new().name("um-sim faults".into());
        let service =
            service.spawn(|| Service::run(shared, setup.faults, options)).map_err(|e| {
                Error::with_source(ErrorKind::OutOfHostMemory, "cannot start the fault thread", e)
            })?;
        (self.process, self.started) = (Process::current(), Some((machine, service)));
        Ok(())
    }

    fn start_packing(&mut self) -> Result<()> {
        Ok(())
    }

    fn packer(&self) -> Option<&dyn Packer> {
        Some(&**self.machine().ok()?)
    }

    fn check_process(&self) -> Result<()> {
        self.process.check()
    }

    fn is_in_kernel(&self) -> bool {
        let machine = self.started.as_ref().map(|(machine, _)| machine);
        machine.is_some_and(|machine| Arc::as_ptr(&machine.progress) == OWN_PROGRESS.get())
    }

    fn reserve(&self, id: RegionId, bytes: u64, home: Home) -> Result<Addresses> {
        let machine = self.machine()?;
        let region = Arc::new(Region::new(id, bytes, home, &machine.layout)?);
        let mut regions = machine.regions.write();
        if regions.by_id.contains_key(&id) {
            return Err(Error::invalid(format!("{id:?} is already reserved")));
        }
        regions.by_address.insert(region.extent().start, id);
        regions.by_id.insert(id, region.clone());
        Ok(region.addresses())
    }

    fn release(&self, id: RegionId) {
        let Ok(machine) = self.machine() else { return };
        let mut regions = machine.regions.write();
        let Some(region) = regions.by_id.remove(&id) else { return };
        regions.by_address.remove(&region.extent().start);
        drop(regions);
        machine.access.lock().forget(region.extent());
    }

    fn create_frame(&self, frame: Frame) -> Result<()> {
        self.machine()?.frames(frame).create(frame)
    }

    fn commit(&self, page: Span) {
        let region = self.machine().and_then(|machine| machine.region(page));
        // Smaller pages are better left to fault in, on the thread that fills them.
        if let Ok(memory) = region.and_then(|region| region.host_memory(page))
            && page.len() as usize >= sys::HUGE_PAGE
        {
            sys::prepare(memory.alias, page.len() as usize);
        }
    }

    fn decommit(&self, page: Span) -> Result<()> {
        self.machine()?.decommit(page)
    }

    fn execute(&self, step: &Step, after: &[Fence]) -> Result<Option<Fence>> {
        self.machine()?.execute(step, after)
    }

    fn create_stream(&self, device: Device) -> Result<Stream> {
        let machine = self.machine()?;
        Ok(Stream::from_queue(Arc::new(SimStream::spawn(machine, machine.check(device)?)?)))
    }

    unsafe fn borrow_stream(&self, device: Device, _handle: u64) -> Result<Stream> {
        let machine = self.machine()?;
        Ok(Stream::from_queue(Arc::new(SimStream::immediate(machine, machine.check(device)?))))
    }

    fn accepts(&self, stream: &Stream) -> bool {
        let both = stream.downcast::<SimStream>().zip(self.started.as_ref());
        both.is_some_and(|(own, (machine, _))| Arc::ptr_eq(&own.lane.progress, &machine.progress))
    }

    fn synchronize(&self) -> Result<()> {
        let machine = self.machine()?;
        let lanes = machine.wait_for_streams()?;
        machine.turn_to_host();
        lanes.iter().find_map(|lane| lane.failure.lock().take()).map_or(Ok(()), Err)
    }

    fn wait_until_idle(&self) -> Result<()> {
        let machine = self.machine()?;
        machine.wait_for_streams().map(|_| machine.turn_to_host())
    }
}

impl Drop for SimBackend {
    fn drop(&mut self) {
        let Some(started) = self.started.take() else { return };
        if !self.process.is_current() {
            return mem::forget(started);
        }
        // Leaked, not freed under a kernel, if no thread can be started below.
        let started = ManuallyDrop::new(started);
        let shut_down = move || {
            let (machine, service) = ManuallyDrop::into_inner(started);
            // A wait fails only on a stream's own thread or in a forked child.
            let _ = machine.wait_for_streams();
            machine.layout.mailbox.stop();
            let _ = service.join();
        };
        // A kernel or a fault can hold the manager's last reference, and cannot wait for itself.
        if ROLE.get() == Role::Host && OWN_LANE.get() == 0 {
            shut_down();
        } else {
            let _ = thread::Builder::new().spawn(shut_down);
        }
    }
}
