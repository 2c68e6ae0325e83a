//! CUDA contexts: making one current for a call, and its pool of events.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use cudarc::driver::sys::{self, CUcontext, CUdevice_attribute, CUevent};
use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;
use um_core::host::Process;
use um_core::{Device, Error, Result};

use crate::driver::{self, cu, safely, twice, unavailable};
use crate::kernels::Kernels;

/// A device's primary context, which cudarc, PyTorch and CuPy share, or one that the user made.
pub(crate) struct Context {
    raw: usize,
    /// Keeps it alive. A context known only by its handle is its owner's to keep.
    owner: Option<Arc<CudaContext>>,
    spare_events: Mutex<Vec<usize>>,
    pub kernels: Kernels,
    /// cudarc orders a slice between streams only while it has made a stream itself.
    counted_stream: OnceLock<Arc<CudaStream>>,
    /// Our streams that are gone but for cudarc's handles to them.
    orphans: Mutex<Vec<Arc<CudaStream>>>,
}

/// Restores the thread's earlier context, which may be another library's choice, or none.
pub(crate) struct Current(Option<CUcontext>);

impl Current {
    /// Notes the thread's context before a call on cudarc's safe layer, which changes it.
    pub fn save() -> Result<Self> {
        let mut earlier = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuCtxGetCurrent(&mut earlier)) }.map(|()| Self(Some(earlier)))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(earlier) = self.0 {
            // SAFETY: it was current on this thread a moment ago.
            let _ = unsafe { cu!(cuCtxSetCurrent(earlier)) };
        }
    }
}

impl Context {
    pub fn new(raw: CUcontext, owner: Option<Arc<CudaContext>>) -> Arc<Self> {
        Arc::new(Self {
            raw: raw as usize,
            owner,
            spare_events: Mutex::default(),
            kernels: Kernels::default(),
            counted_stream: OnceLock::new(),
            orphans: Mutex::default(),
        })
    }

    pub fn raw(&self) -> CUcontext {
        self.raw as CUcontext
    }

    pub fn owner(&self) -> Option<&Arc<CudaContext>> {
        self.owner.as_ref()
    }

    /// Makes it the thread's context until the result is dropped.
    pub fn enter(&self) -> Result<Current> {
        let mut earlier = Current::save()?;
        if earlier.0 == Some(self.raw()) {
            earlier.0 = None;
        } else {
            // SAFETY: the context lives as long as `self`.
            unsafe { cu!(cuCtxSetCurrent(self.raw())) }?;
        }
        Ok(earlier)
    }

    pub fn synchronize(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: a context is current.
        unsafe { cu!(cuCtxSynchronize()) }
    }

    /// Has cudarc order its slices between the streams that we wrap.
    pub fn order_cudarc_slices(&self) -> Result<()> {
        if let (Some(owner), None) = (&self.owner, self.counted_stream.get()) {
            let _current = self.enter()?;
            // cudarc keeps the error of a failed drop, and gives it to the next call instead.
            let stream = owner.new_stream().or_else(|_| owner.new_stream());
            let _ = self.counted_stream.set(safely(stream, "cuStreamCreate")?);
        }
        Ok(())
    }

    /// Destroys those of our streams, this one included, that nothing refers to any more. The context
    /// must be current.
    pub fn retire_streams(&self, stream: Option<Arc<CudaStream>>) {
        let mut orphans = self.orphans.lock();
        for orphan in std::mem::take(&mut *orphans).into_iter().chain(stream) {
            match Arc::try_unwrap(orphan) {
                // SAFETY: the stream is ours. The driver keeps it until its work has ended.
                Ok(last) => _ = twice(|| unsafe { cu!(cuStreamDestroy_v2(last.cu_stream())) }),
                Err(shared) => orphans.push(shared),
            }
        }
    }

    /// An event without timing. The context must be current.
    pub fn take_event(&self) -> Result<CUevent> {
        if let Some(event) = self.spare_events.lock().pop() {
            return Ok(event as CUevent);
        }
        let mut event = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuEventCreate(&mut event, flags)) }.map(|()| event)
    }

    /// An event can be recorded again at once: waits already queued keep its earlier meaning.
    pub fn return_event(&self, event: CUevent) {
        self.spare_events.lock().push(event as usize);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _current = self.enter();
        self.kernels.unload();
        self.retire_streams(None);
        (self.counted_stream, self.orphans) = Default::default();
        for event in self.spare_events.get_mut().drain(..) {
            // SAFETY: the event is ours, and no fence has it.
            let _ = twice(|| unsafe { cu!(cuEventDestroy_v2(event as CUevent)) });
        }
        // cudarc makes the context current to release it, and `_current` must undo that.
        self.owner = None;
    }
}

/// One of a manager's devices.
pub(crate) struct Gpu {
    pub ordinal: usize,
    /// Dropped first: only `context` releases it without changing the thread's current one.
    pub safe: Arc<CudaContext>,
    pub context: Arc<Context>,
}

impl Gpu {
    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.safe.cu_device())) }
            .map(|()| value)
    }

    /// The free memory, less room for other libraries: a sixteenth of the card, or 256 MiB.
    pub fn default_budget(&self) -> Result<u64> {
        let _current = self.context.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free - (total / 16).max(256 << 20).min(free / 2)) as u64)
    }
}

/// A manager's devices, and the other contexts on them that its streams have come from.
pub(crate) struct Gpus {
    pub all: Vec<Gpu>,
    /// Tells this manager's streams from others'.
    pub id: u64,
    pub opener: Process,
    guests: Mutex<Vec<(Device, Arc<Context>)>>,
}

impl Gpus {
    pub fn open(ordinals: &[usize]) -> Result<Self> {
        driver::load()?;
        let count = safely(CudaContext::device_count(), "cuDeviceGetCount")? as usize;
        if count == 0 {
            return Err(unavailable("the NVIDIA driver sees no device"));
        }
        let _current = Current::save()?;
        let mut all = Vec::<Gpu>::new();
        for &ordinal in ordinals {
            if ordinal >= count || all.iter().any(|gpu| gpu.ordinal == ordinal) {
                return Err(Error::invalid(format!(
                    "CUDA device {ordinal} is unknown or listed twice; the driver sees {count}"
                )));
            }
            let safe = safely(CudaContext::new(ordinal), "starting the device's context")?;
            all.push(Gpu {
                ordinal,
                context: Context::new(safe.cu_ctx(), Some(safe.clone())),
                safe,
            });
        }
        let (id, opener) = (um_core::backend::Fence::new_lane(), Process::current());
        Ok(Self { all, id, opener, guests: Mutex::default() })
    }

    pub fn get(&self, device: Device) -> &Gpu {
        &self.all[device.0]
    }

    /// Whether every device can reach every other's memory.
    pub fn are_peers(&self) -> Result<bool> {
        for (one, other) in self.all.iter().flat_map(|a| self.all.iter().map(move |b| (a, b))) {
            let mut can = i32::from(one.ordinal == other.ordinal);
            if can == 0 {
                // SAFETY: the pointer is to a local.
                unsafe {
                    cu!(cuDeviceCanAccessPeer(
                        &mut can,
                        one.safe.cu_device(),
                        other.safe.cu_device()
                    ))
                }?;
            }
            if can == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The context with this handle, which must be on `device`.
    pub fn context(
        &self,
        device: Device,
        raw: CUcontext,
        owner: Option<Arc<CudaContext>>,
    ) -> Result<Arc<Context>> {
        match self.all.iter().position(|gpu| gpu.context.raw() == raw) {
            Some(index) if index == device.0 => return Ok(self.get(device).context.clone()),
            Some(index) => {
                return Err(Error::invalid(format!(
                    "the stream is on device {index}, not on {device}"
                )));
            }
            None => {}
        }
        let mut guests = self.guests.lock();
        if let Some((_, known)) =
            guests.iter().find(|(on, guest)| (*on, guest.raw()) == (device, raw))
        {
            return Ok(known.clone());
        }
        let (guest, mut found) = (Context::new(raw, owner), 0);
        // SAFETY: the pointer is to a local.
        guest.enter().and_then(|_current| unsafe { cu!(cuCtxGetDevice(&mut found)) })?;
        let Gpu { ordinal, safe, .. } = self.get(device);
        if found != safe.cu_device() {
            let message =
                format!("the stream is on CUDA device {found}, not on CUDA device {ordinal}");
            return Err(Error::invalid(message));
        }
        guests.push((device, guest.clone()));
        Ok(guest)
    }

    pub fn synchronize(&self) -> Result<()> {
        let guests = self.guests.lock().clone();
        self.all
            .iter()
            .map(|gpu| &gpu.context)
            .chain(guests.iter().map(|guest| &guest.1))
            .try_for_each(|c| c.synchronize())
    }
}

/// Starts the driver and a device's context on another thread, so that the first manager does not
/// have to wait for them. The context then lives as long as the process.
pub fn warm_up(ordinal: usize) -> JoinHandle<Result<()>> {
    thread::spawn(move || Gpus::open(&[ordinal]).map(std::mem::forget))
}
