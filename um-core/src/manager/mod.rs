//! The manager: an engine, a back end and a mover thread.

mod access;
mod allocator;
mod config;
mod flushing;
mod hazards;
mod health;
mod heap;
mod launches;
mod lifetimes;
mod mover;
mod packing;
mod page_hazards;
mod recording;
mod reentry;
mod room;
mod shared;
mod stock;
mod supply;
mod tables;
mod waits;
mod watchers;

use std::fmt;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

pub(crate) use self::allocator::{ALIGNMENT, Region};
pub use self::config::{Choice, Config};
pub(crate) use self::heap::Heap as FreeList;
pub(crate) use self::reentry::hand_off;
pub(crate) use self::room::Loan;
pub(crate) use self::shared::Shared;

use self::access::Relay;
use self::allocator::Allocator;
use self::health::Health;
use self::mover::Mover;
use self::recording::Recording;
use self::shared::State;
use self::stock::Stock;
use self::supply::Memory;
use crate::backend::{Backend, FaultHandler, Quota, RegionId, Setup, Stream};
use crate::disk::Disk;
use crate::engine::{Engine, Input};
use crate::record::Header;
use crate::{Device, Error, ErrorKind, Event, Result, Stats, Waits};

/// Owns a budget on one or more devices, and the buffers that share it.
///
/// Clones are the same manager, and any thread may use it. It lives until its last clone and its
/// last buffer are dropped.
#[derive(Clone)]
pub struct Manager(Arc<Owner>);

/// Stops the mover thread when the last handle goes.
struct Owner {
    shared: Arc<Shared>,
    mover: Option<JoinHandle<()>>,
    /// Held while a budget changes, so that frames are freed before others are allowed.
    resizing: Mutex<()>,
    ordinals: Vec<usize>,
}

impl Manager {
    #[doc(hidden)]
    pub fn new(mut backend: Box<dyn Backend>, mut config: Config) -> Result<Self> {
        let mut settings = config.settings(&*backend)?;
        let page_bytes = settings.page_bytes;
        let relay = Arc::new(Relay::default());
        let pinned = Arc::new(Quota::within(config.pinned_limit, Arc::downgrade(&relay) as _));
        backend.start(Setup {
            page_bytes,
            pinned: pinned.clone(),
            synchronous: config.synchronous,
            faults: Arc::downgrade(&relay) as Weak<dyn FaultHandler>,
        })?;
        let shelves = packing::start(config.pack, &settings, &mut *backend)?;
        settings.pack = shelves.is_some();
        settings.files_stay = settings.pack && config.pack == crate::Pack::Auto;
        let engine = Engine::new(settings.clone(), || config.advisers())?;
        let header = Header {
            settings,
            backend: backend.name().into(),
            policy: config.policy.name.chars().take(256).collect(),
            prefetch: config.prefetch.name.chars().take(256).collect(),
        };
        let recording = Recording::start(config.record.take().map(|out| out as _), &header)?;

        let backend: Arc<dyn Backend> = backend.into();
        let abilities = backend.capabilities();
        let stock = Stock::new(backend.clone(), page_bytes, config.host_limit);
        shelves.into_iter().for_each(|address| stock.add_region(RegionId::SHELVES, address));
        let limit = Input::LimitHost { bytes: config.host_limit, spill: config.spill.is_some() };
        let disk = Disk::new(page_bytes, config.spill);
        let (memory, health) = (Arc::new(Memory { stock, pinned, disk }), Arc::<Health>::default());
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                engine,
                allocator: Allocator::new(page_bytes, abilities.arena_bytes),
                watchers: Default::default(),
                recording,
                next_ticket: 0,
                leftovers: Vec::new(),
                disk_errors: Default::default(),
                copied_bytes: 0,
                tables: Default::default(),
                exposed: false,
                concealed_at: 0,
                heap_settled_at: None,
                users_of_erased: Vec::new(),
            }),
            mover: Mover::new(backend.clone(), memory.clone(), health.clone(), page_bytes),
            abilities,
            backend,
            header,
            host_limit: config.host_limit,
            synchronous: config.synchronous,
            in_engine: Default::default(),
            memory,
            health,
            stopwatch: Default::default(),
            unflushed: Default::default(),
            _faults: relay.clone(),
        });
        shared.apply(&mut shared.state.lock(), &limit)?;
        relay.0.get_or_init(|| Arc::downgrade(&shared));
        recording::finish_at_exit(&shared);
        let mover = thread::Builder::new()
            .name("um-mover".into())
            .spawn({
                let shared = shared.clone();
                move || {
                    shared.mover.serve(|| {
                        let recording = &mut shared.state.lock().recording;
                        recording.write(|writer| writer.flush());
                        recording.is_on()
                    });
                }
            })
            .map_err(|cause| {
                Error::with_source(ErrorKind::Driver, "cannot start a thread", cause)
            })?;
        let mut ordinals = config.ordinals;
        ordinals.extend(ordinals.len()..shared.abilities.devices);
        Ok(Self(Arc::new(Owner { shared, mover: Some(mover), resizing: Mutex::new(()), ordinals })))
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    #[doc(hidden)]
    pub fn downcast_backend<B: Backend>(&self) -> Option<&B> {
        (&*self.shared().backend as &dyn std::any::Any).downcast_ref()
    }

    /// The back end's name: `cuda`, `cuda-managed` or `sim`.
    pub fn backend(&self) -> &'static str {
        self.shared().backend.name()
    }

    /// The policy's name.
    pub fn policy(&self) -> &str {
        &self.shared().header.policy
    }

    /// The prefetcher's name.
    pub fn prefetcher(&self) -> &str {
        &self.shared().header.prefetch
    }

    /// How many devices it has.
    pub fn device_count(&self) -> usize {
        self.shared().abilities.devices
    }

    /// The CUDA ordinal of each device, as they were given to the builder.
    pub fn ordinals(&self) -> &[usize] {
        &self.0.ordinals
    }

    /// The page size in bytes.
    pub fn page_size(&self) -> u64 {
        self.shared().page_bytes()
    }

    /// The most host memory that it may hold.
    pub fn host_limit(&self) -> u64 {
        self.shared().host_limit
    }

    /// The folder that it spills pages to, if it has one.
    pub fn spill_dir(&self) -> Option<&Path> {
        self.shared().memory.disk.spill_dir()
    }

    /// Whether residency and counts are exact. On `cuda-managed` the driver also moves pages, so
    /// they are estimates.
    pub fn is_exact(&self) -> bool {
        !self.shared().abilities.coherent
    }

    /// The device's budget in effect, in bytes: whole pages, and less than was set if other programs
    /// have taken the card's memory.
    pub fn budget(&self, device: Device) -> Result<u64> {
        self.shared().enter()?.engine.budget(device)
    }

    /// Changes a device's budget. When it returns, the memory beyond it has been freed.
    ///
    /// It fails with [`ErrorKind::OutOfDeviceMemory`] if more than that is leased, pinned or always
    /// mapped.
    pub fn set_budget(&self, device: Device, bytes: u64) -> Result<()> {
        let shared = self.shared();
        // A caller that is refused must not first wait for another's change, which may wait for it.
        drop(shared.lock()?);
        let _resizing = self.0.resizing.lock();
        let mut state = shared.lock()?;
        state.engine.budget(device)?;
        // Another device may have shrunk to less than could be asked for.
        let least = self.page_size() * shared.abilities.min_frames;
        let budget_of = |other| {
            if other == device {
                Ok(bytes)
            } else {
                state.engine.budget(other).map(|now| now.max(least))
            }
        };
        let budgets: Vec<u64> = self.devices().map(budget_of).collect::<Result<_>>()?;
        config::check_budgets(&budgets, self.page_size(), &*shared.backend)?;
        // Frames that an earlier, failed call left to free must go before more are allowed.
        shared.drain(&mut state)?;
        shared.apply_patiently(&mut state, &Input::SetBudget(device, bytes), |_| Ok(()))?;
        shared.drain(&mut state)
    }

    fn devices(&self) -> impl Iterator<Item = Device> {
        (0..self.device_count()).map(Device)
    }

    /// Makes a stream on the first device.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_on(Device(0))
    }

    /// Makes a stream on a device.
    pub fn stream_on(&self, device: Device) -> Result<Stream> {
        self.shared().lock()?.engine.budget(device)?;
        self.shared().backend.create_stream(device)
    }

    /// Wraps a `CUstream` that the caller owns: 0 or 1 is the legacy default stream, and 2 the
    /// per-thread one. On `sim` the handle is ignored, and the result stands for the work that the
    /// calling thread does while it holds a lease.
    ///
    /// # Safety
    ///
    /// `handle` must be a stream of `device` that outlives the result, its clones and its leases.
    /// Its context must outlive the manager.
    pub unsafe fn stream_from_raw(&self, device: Device, handle: u64) -> Result<Stream> {
        self.shared().lock()?.engine.budget(device)?;
        // SAFETY: the caller's promise is the one that the back end asks for.
        unsafe { self.shared().backend.borrow_stream(device, handle) }
    }

    /// Waits for every migration, and for all work on the manager's devices.
    pub fn synchronize(&self) -> Result<()> {
        self.shared().flush_dropped();
        self.shared().quiesce(&mut self.shared().lock()?)
    }

    /// The counters so far. In a forked child they are all 0.
    pub fn stats(&self) -> Stats {
        let shared = self.shared();
        let Some(state) = shared.enter_or_panic() else { return Stats::default() };
        Stats {
            host_bytes: shared.memory.stock.bytes() + state.copied_bytes,
            pinned_bytes: shared.memory.pinned.used(),
            ignored_hints: state.watchers.ignored_hints
                + shared.backend.driver_paging().map_or(0, |paging| paging.ignored_hints()),
            ..state.engine.stats()
        }
    }

    /// The time spent waiting for pages so far.
    pub fn waits(&self) -> Waits {
        let shared = self.shared();
        shared.backend.check_process().map(|()| shared.stopwatch.read()).unwrap_or_default()
    }

    /// Subscribes to the engine's decisions from now on. The manager never waits for a subscriber:
    /// while `capacity` events (at most 2^20) are unread, further ones are dropped.
    pub fn events(&self, capacity: usize) -> Receiver<Event> {
        let Some(mut state) = self.shared().enter_or_panic() else { return channel().1 };
        state.watchers.subscribe(capacity.clamp(1, 1 << 20))
    }

    /// Ends the recording, if there is one, and reports any failure to write it. Dropping the
    /// manager ends it too, and so does a normal exit.
    pub fn finish_recording(&self) -> Result<()> {
        self.shared().enter()?.recording.finish()
    }
}

impl PartialEq for Manager {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Manager {}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager")
            .field("backend", &self.backend())
            .field("policy", &self.policy())
            .field("page_size", &self.page_size())
            .finish_non_exhaustive()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let shared = &self.shared;
        if shared.backend.check_process().is_err() {
            return std::mem::forget((shared.clone(), self.mover.take()));
        }
        if shared.is_reentered() {
            let (resizing, ordinals) = Default::default();
            let owner =
                Self { shared: shared.clone(), mover: self.mover.take(), resizing, ordinals };
            return hand_off(move || drop(owner));
        }
        shared.end_unflushed(true);
        let mut state = shared.state.lock();
        // No buffer is left, so the steps still queued have nothing to save. Only the work already
        // started matters, and a kernel among it may yet fault and need them.
        let last_users: hazards::Fences = (state.allocator.regions())
            .flat_map(|id| {
                shared.mover.hazards().all(id.span(0, crate::backend::RegionId::MAX_BYTES))
            })
            .collect();
        let _ = shared.wait_for(&mut state, &last_users);
        if shared.mover.is_unfenced() {
            let _ = shared.unlocked(&mut state, || shared.backend.synchronize());
        }
        if let Err(error) = state.recording.finish() {
            tracing::warn!(%error, "the recording is incomplete");
        }
        drop(state);
        shared.mover.close();
        if let Some(mover) = self.mover.take() {
            let _ = mover.join();
        }
        shared.memory.disk.close();
        shared.memory.stock.close();
        // A fault's service thread may still hold a reference, and must not be the one to drop the
        // back end that it belongs to.
        while Arc::strong_count(shared) > 1 {
            thread::yield_now();
        }
    }
}
