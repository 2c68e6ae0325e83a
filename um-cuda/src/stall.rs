//! Timing a stream's wait for copies, by an event on each side of it.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::result::event::{self, elapsed};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult, CUstream};
use um_core::backend::Stall;

use crate::context::Context;
use crate::driver::{cu, twice};

/// A timed event. It serves statistics only, so a failure to make one is no error.
pub(crate) struct Mark {
    context: Arc<Context>,
    raw: usize,
}

impl Mark {
    /// Marks the work on a stream of `context`, which is current.
    pub fn record(context: &Arc<Context>, stream: CUstream) -> Option<Self> {
        let raw = event::create(CUevent_flags::CU_EVENT_DEFAULT).ok()?;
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
        // SAFETY: both events are live, and have been recorded.
        match unsafe { elapsed(self.0.raw as CUevent, self.1.raw as CUevent) } {
            Ok(millis) => Some(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default()),
            Err(error) if error.0 == CUresult::CUDA_ERROR_NOT_READY => None,
            Err(_) => Some(Duration::ZERO),
        }
    }
}
