//! CUDA contexts: making one current for a call, and its pool of events.

use std::ptr::null_mut;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUcontext, CUdevice_attribute, CUevent};
use parking_lot::Mutex;
use um_core::{Device, Error, Result};

use crate::driver::{self, cu, safely, twice, unavailable};
use crate::fork::Opener;
use crate::kernels::Kernels;

/// A device's primary context, which cudarc, PyTorch and CuPy share, or one that the user made.
pub(crate) struct Context {
    raw: usize,
    /// Keeps it alive. A context known only by its handle is its owner's to keep.
    owner: Option<Arc<CudaContext>>,
    spare_events: Mutex<Vec<usize>>,
    pub kernels: Kernels,
}

/// Restores the thread's earlier context, which may be another library's choice.
pub(crate) struct Current(CUcontext);

impl Current {
    /// Notes the thread's context before a call on cudarc's safe layer, which changes it.
    pub fn save() -> Result<Self> {
        let mut earlier = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuCtxGetCurrent(&mut earlier)) }.map(|()| Self(earlier))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: it was current on this thread a moment ago.
            let _ = unsafe { cu!(cuCtxSetCurrent(self.0)) };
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
        if earlier.0 == self.raw() {
            earlier.0 = null_mut();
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
        safely(self.safe.attribute(attribute), "cuDeviceGetAttribute")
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
    pub opener: Opener,
    guests: Mutex<Vec<Arc<Context>>>,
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
        let (id, opener) = (um_core::backend::Fence::new_lane(), Opener::this_process());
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

    /// The context with this handle, which is on `device` unless it is another device's primary one.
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
        if !guests.iter().any(|guest| guest.raw() == raw) {
            guests.push(Context::new(raw, owner));
        }
        Ok(guests.iter().find(|guest| guest.raw() == raw).expect("just added").clone())
    }

    pub fn synchronize(&self) -> Result<()> {
        let guests = self.guests.lock().clone();
        self.all.iter().map(|gpu| &gpu.context).chain(&guests).try_for_each(|c| c.synchronize())
    }
}

/// Starts the driver and a device's context on another thread, so that the first manager does not
/// have to wait for them. The context then lives as long as the process.
pub fn warm_up(ordinal: usize) -> JoinHandle<Result<()>> {
    thread::spawn(move || Gpus::open(&[ordinal]).map(std::mem::forget))
}
