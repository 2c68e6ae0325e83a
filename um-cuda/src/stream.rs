//! CUDA streams and events as queues and fences.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUevent, CUstream};
use um_core::backend::{Block, Fence, Gather, Queue, Signal, Span, Stall, Stream};
use um_core::{Access, Device, Error, ErrorKind, Result};

use crate::context::{Context, Gpus};
use crate::driver::{Code, cu, raw, twice};
use crate::ring::Filling;
use crate::stall::{Between, Mark};

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
/// In `UserStream::used_by`: more than one thread has used it.
const MANY: u64 = u64::MAX;

/// A recorded event.
pub(crate) struct Event {
    context: Arc<Context>,
    raw: usize,
    lane: u64,
}

impl Event {
    /// Marks the work on a stream of `context`, which is current.
    pub fn record(context: &Arc<Context>, stream: CUstream, lane: u64) -> Result<Self> {
        let event = Self { context: context.clone(), raw: context.take_event()? as usize, lane };
        // SAFETY: both handles are live, and of this context.
        unsafe { cu!(cuEventRecord(event.raw as CUevent, stream)) }.map(|()| event)
    }

    fn hold_back(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both handles are live. They may be of different contexts.
        unsafe { cu!(cuStreamWaitEvent(stream, self.raw as CUevent, 0)) }
    }
}

impl Signal for Event {
    fn lane(&self) -> u64 {
        self.lane
    }

    fn wait(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the event is live.
        unsafe { cu!(cuEventSynchronize(self.raw as CUevent)) }
    }

    fn has_passed(&self) -> bool {
        // SAFETY: the event is live.
        let query = |_current| unsafe { raw!(cuEventQuery(self.raw as CUevent)) };
        self.context.enter().map(query).is_ok_and(|code| code == Code::SUCCESS)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.return_event(self.raw as CUevent);
    }
}

/// Makes a stream of the current context wait for a fence.
pub(crate) fn order(stream: CUstream, fence: &Fence) -> Result<()> {
    if let Some(event) = fence.downcast::<Event>() {
        event.hold_back(stream)
    } else if let Some(filling) = fence.downcast::<Filling>() {
        filling.with_event(|event| event.hold_back(stream))
    } else {
        fence.wait()
    }
}

/// One of our own streams, for copies in one direction.
pub(crate) struct Lane {
    pub context: Arc<Context>,
    raw: usize,
    pub id: u64,
}

impl Lane {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the pointer is to a local.
        Self::create(context, |raw, flags| unsafe { cu!(cuStreamCreate(raw, flags)) })
    }

    /// One whose kernels go before those that other streams have waiting.
    pub fn urgent(context: &Arc<Context>) -> Result<Arc<Self>> {
        // The driver takes a priority beyond its range as the highest.
        // SAFETY: the pointer is to a local.
        Self::create(context, |raw, flags| unsafe {
            cu!(cuStreamCreateWithPriority(raw, flags, -100))
        })
    }

    fn create(
        context: &Arc<Context>,
        create: impl FnOnce(&mut CUstream, u32) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let _current = context.enter()?;
        let mut raw = null_mut();
        create(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)?;
        Ok(Arc::new(Self { context: context.clone(), raw: raw as usize, id: Fence::new_lane() }))
    }

    pub fn raw(&self) -> CUstream {
        self.raw as CUstream
    }

    /// Makes its later work wait for these fences.
    pub fn follow(&self, after: &[Fence]) -> Result<()> {
        let _current = self.context.enter()?;
        let foreign = |fence: &&Fence| fence.lane() != self.id;
        after.iter().filter(foreign).try_for_each(|fence| order(self.raw(), fence))
    }

    /// Queues work after some fences, and returns the fence that follows it.
    pub fn run(
        &self,
        after: &[Fence],
        work: impl FnOnce(CUstream) -> Result<()>,
    ) -> Result<Option<Fence>> {
        let _current = self.context.enter()?;
        self.follow(after)?;
        work(self.raw())?;
        Ok(Some(Fence::new(Arc::new(Event::record(&self.context, self.raw(), self.id)?))))
    }

    pub fn synchronize(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(self.raw())) }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the stream is ours. The driver keeps it until its work has ended.
        let _ = twice(|| unsafe { cu!(cuStreamDestroy_v2(self.raw())) });
    }
}

/// A stream that leases are taken for.
pub(crate) struct UserStream {
    pub manager: u64,
    device: Device,
    context: Arc<Context>,
    raw: usize,
    /// The driver's id. Unlike a handle, it is never reused.
    id: u64,
    /// For the per-thread stream: the id of the one thread's stream that it has stood for, or `MANY`.
    used_by: AtomicU64,
    safe: Option<Arc<CudaStream>>,
    origin: Origin,
}

/// Who made a stream, and so who destroys it.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Manager,
    Cudarc,
    Other,
}

impl UserStream {
    /// The stream is a blocking one. cudarc would not order a slice between it and the default stream
    /// of a `CudaContext` of the user's, since that has not counted it.
    pub fn create(gpus: &Gpus, device: Device) -> Result<Stream> {
        let gpu = gpus.get(device);
        let (_current, mut raw) = (gpu.context.enter()?, null_mut());
        // SAFETY: the pointer is to a local. The stream outlives cudarc's handles to it.
        let safe = unsafe {
            cu!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_DEFAULT as u32))?;
            gpu.safe.wrap_borrowed_stream(raw)
        };
        Self::wrap(gpus, device, gpu.context.clone(), raw, Some(safe), Origin::Manager)
    }

    pub fn from_cudarc(gpus: &Gpus, device: Device, stream: Arc<CudaStream>) -> Result<Stream> {
        let owner = stream.context();
        let context = gpus.context(device, owner.cu_ctx(), Some(owner.clone()))?;
        Self::wrap(gpus, device, context, stream.cu_stream(), Some(stream), Origin::Cudarc)
    }

    /// # Safety
    ///
    /// `handle` must be a stream that outlives the result.
    pub unsafe fn borrow(gpus: &Gpus, device: Device, handle: u64) -> Result<Stream> {
        let primary = &gpus.get(device).context;
        let _current = primary.enter()?;
        let mut raw = null_mut();
        // SAFETY: the caller vouches for the handle. A default stream gives the current context.
        unsafe { cu!(cuStreamGetCtx(handle as CUstream, &mut raw)) }?;
        let context = gpus.context(device, raw, None)?;
        // SAFETY: the stream is of this context, and the caller keeps it alive.
        let safe =
            context.owner().map(|owner| unsafe { owner.wrap_borrowed_stream(handle as CUstream) });
        Self::wrap(gpus, device, context, handle as CUstream, safe, Origin::Other)
    }

    fn wrap(
        gpus: &Gpus,
        device: Device,
        context: Arc<Context>,
        raw: CUstream,
        safe: Option<Arc<CudaStream>>,
        origin: Origin,
    ) -> Result<Stream> {
        let (manager, raw, used_by) = (gpus.id, raw as usize, AtomicU64::new(0));
        let mut stream = Self { manager, device, context, raw, id: 0, used_by, safe, origin };
        stream.id = stream_id(&stream.context, raw)?;
        stream.used_by = stream.id.into();
        Ok(Stream::from_queue(Arc::new(stream)))
    }

    /// cudarc's handle to it, if its context has one.
    pub fn to_cudarc(&self) -> Result<Option<Arc<CudaStream>>> {
        if self.origin != Origin::Cudarc {
            self.context.order_cudarc_slices()?;
        }
        Ok(self.safe.clone())
    }

    /// Fences would become nodes of the graph, and pass only when it is launched.
    fn check_not_capturing(&self, advice: &str) -> Result<()> {
        // The calls that follow report any failure.
        let (Ok(_current), mut status) = (self.context.enter(), 0_u32) else { return Ok(()) };
        // SAFETY: the stream is live, and the pointer is to a local of the enum's size.
        let code =
            unsafe { raw!(cuStreamIsCapturing(self.raw as CUstream, (&raw mut status).cast())) };
        if status == 0 && code != Code::STREAM_CAPTURE_IMPLICIT {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Conflict,
            format!("the stream is part of a CUDA graph capture; {advice}"),
        ))
    }

    /// Whether it is the same stream on every thread, and of this context.
    pub fn is_one_of(&self, context: &Context) -> bool {
        self.raw != PER_THREAD && self.context.raw() == context.raw()
    }

    pub fn belongs(stream: &Stream, gpus: &Gpus) -> bool {
        stream.downcast::<Self>().is_some_and(|stream| stream.manager == gpus.id)
    }

    /// The stream whose work so far includes all that was queued through this one, and its id.
    /// The per-thread handle means another stream on each thread, and the legacy stream waits for
    /// every one of them.
    fn covering(&self) -> Result<(CUstream, u64)> {
        if self.raw == PER_THREAD && (self.lane() != self.id || self.used_by.load(SeqCst) == MANY) {
            return Ok((LEGACY as CUstream, stream_id(&self.context, LEGACY)?));
        }
        Ok((self.raw as CUstream, self.id))
    }
}

fn stream_id(context: &Context, raw: usize) -> Result<u64> {
    let _current = context.enter()?;
    let mut id = 0;
    // SAFETY: the stream is live, and the pointer is to a local.
    unsafe { cu!(cuStreamGetId(raw as CUstream, &mut id)) }.map(|()| id)
}

// SAFETY: an event recorded on a stream passes after its earlier work, and `cuStreamWaitEvent` holds
// back its later work.
unsafe impl Queue for UserStream {
    fn device(&self) -> Device {
        self.device
    }

    fn handle(&self) -> u64 {
        self.raw as u64
    }

    fn lane(&self) -> u64 {
        if self.raw != PER_THREAD {
            return self.id;
        }
        let id = stream_id(&self.context, PER_THREAD).unwrap_or_else(|_| Fence::new_lane());
        if id != self.id {
            self.used_by.store(MANY, SeqCst);
        }
        id
    }

    fn admit(&self, _ranges: &[(Span, Access)]) -> Result<()> {
        self.check_not_capturing("take the lease before it, and around each launch of the graph")
    }

    fn dismiss(&self, _ranges: &[(Span, Access)]) -> Result<()> {
        self.check_not_capturing("end the lease after it")
    }

    fn record(&self) -> Result<Fence> {
        let _current = self.context.enter()?;
        let (stream, lane) = self.covering()?;
        Ok(Fence::new(Arc::new(Event::record(&self.context, stream, lane)?)))
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        let _current = self.context.enter()?;
        order(self.raw as CUstream, fence)
    }

    fn wait_for_pages(&self, fences: &[Fence]) -> Result<Option<Box<dyn Stall>>> {
        let _current = self.context.enter()?;
        let stream = self.raw as CUstream;
        let copies = || fences.iter().filter(|fence| fence.is_of_step());
        // A wait for the kernels of another stream is the program's own, and is not timed.
        fences.iter().filter(|f| !f.is_of_step()).try_for_each(|fence| order(stream, fence))?;
        let held_up = copies().any(|copy| !copy.has_passed());
        let start = held_up.then(|| Mark::record(&self.context, stream)).flatten();
        copies().try_for_each(|copy| order(stream, copy))?;
        let end = |start| Some(Box::new(Between(start, Mark::record(&self.context, stream)?)) as _);
        Ok(start.and_then(end))
    }

    fn synchronize(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(self.covering()?.0)) }
    }

    unsafe fn gather(&self, gather: &Gather) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { crate::gather::queue(&self.context, self.raw as CUstream, gather) }
    }

    unsafe fn copy(&self, blocks: &[Block]) -> Result<()> {
        let _current = self.context.enter()?;
        let stream = self.raw as CUstream;
        for &Block { to, to_pitch, from, from_pitch, width, rows } in blocks {
            // Pitches are limited to 31 bits, and rows that far apart lose nothing by going singly.
            if rows == 1 || to_pitch.max(from_pitch) > i32::MAX as u64 {
                for row in 0..rows {
                    let (to, from) = (to + row * to_pitch, from + row * from_pitch);
                    // SAFETY: the caller has leased both ranges on this stream.
                    unsafe { cu!(cuMemcpyAsync(to, from, width as usize, stream)) }?;
                }
                continue;
            }
            let unified = sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED;
            let copy = sys::CUDA_MEMCPY2D {
                srcXInBytes: 0,
                srcY: 0,
                srcMemoryType: unified,
                srcHost: std::ptr::null(),
                srcDevice: from,
                srcArray: null_mut(),
                srcPitch: from_pitch as usize,
                dstXInBytes: 0,
                dstY: 0,
                dstMemoryType: unified,
                dstHost: null_mut(),
                dstDevice: to,
                dstArray: null_mut(),
                dstPitch: to_pitch as usize,
                WidthInBytes: width as usize,
                Height: rows as usize,
            };
            // SAFETY: as above.
            unsafe { cu!(cuMemcpy2DAsync_v2(&copy, stream)) }?;
        }
        Ok(())
    }
}

impl Drop for UserStream {
    fn drop(&mut self) {
        // cudarc makes the context current to destroy a stream, and `_current` must undo that.
        let _current = self.context.enter();
        let safe = self.safe.take();
        if self.origin == Origin::Manager {
            self.context.retire_streams(safe);
        }
    }
}
