//! Timing a stream's wait for copies, by an event on each side of it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};
use um_core::backend::Stall;

use crate::context::Context;
use crate::driver::{Code, cu, symbol, twice};

/// A timed event. It serves statistics only, so a failure to make one is no error.
pub(crate) struct Mark {
    context: Arc<Context>,
    raw: usize,
}

impl Mark {
    /// Marks the work on a stream of `context`, which is current.
    pub fn record(context: &Arc<Context>, stream: CUstream) -> Option<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DEFAULT as u32)) }.ok()?;
        let mark = Self { context: context.clone(), raw: raw as usize };
        // SAFETY: both handles are live, and of this context.
        unsafe { cu!(cuEventRecord(raw, stream)) }.ok().map(|()| mark)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the event is ours. The driver keeps it until it has passed.
        let _ = twice(|| unsafe { cu!(cuEventDestroy_v2(self.raw as CUevent)) });
    }
}

pub(crate) struct Between(pub Mark, pub Mark);

impl Stall for Between {
    fn length(&self) -> Option<Duration> {
        let _current = self.0.context.enter();
        let (mut millis, [start, end]) = (0.0, [&self.0, &self.1].map(|mark| mark.raw as CUevent));
        // SAFETY: both events are live and have been recorded, and the pointer is to a local.
        let code = ELAPSED.map(|elapsed| unsafe { elapsed(&mut millis, start, end) });
        (code != Some(Code::NOT_READY))
            .then(|| Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default())
    }
}

type Elapsed = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> Code;

/// cudarc's name for it changes with its version feature.
static ELAPSED: LazyLock<Option<Elapsed>> = LazyLock::new(|| {
    // SAFETY: that is the function's type.
    symbol(c"cuEventElapsedTime").map(|address| unsafe { std::mem::transmute(address) })
});
