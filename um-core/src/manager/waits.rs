//! The time spent waiting for pages: by the threads that call the manager, and by their streams.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::{Fence, Stall, Stream};
use crate::{Result, Waits};

/// Stalls are read in batches of this many, by when most of them have ended.
const BATCH: usize = 64;

#[derive(Default)]
pub(super) struct Stopwatch {
    host_nanos: AtomicU64,
    stalls: Mutex<Stalls>,
}

#[derive(Default)]
struct Stalls {
    unread: VecDeque<Box<dyn Stall>>,
    total: Duration,
}

impl Stopwatch {
    /// Counts the time that `call` takes as the calling thread's wait.
    pub fn time<T>(&self, call: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = call();
        self.host_nanos.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    /// Makes a stream wait for pages, and counts the time that it then stands still.
    pub fn hold_up(&self, stream: &Stream, until: &[Fence]) -> Result<()> {
        stream.queue().wait_for_pages(until)?.into_iter().for_each(|stall| self.add_stall(stall));
        Ok(())
    }

    fn add_stall(&self, stall: Box<dyn Stall>) {
        let Stalls { unread, total } = &mut *self.stalls.lock();
        unread.push_back(stall);
        if unread.len().is_multiple_of(BATCH) {
            while let Some(length) = unread.front().and_then(|stall| stall.length()) {
                *total += length;
                unread.pop_front();
            }
        }
    }

    pub fn read(&self) -> Waits {
        let Stalls { unread, total } = &mut *self.stalls.lock();
        unread.retain(|stall| stall.length().map(|length| *total += length).is_none());
        Waits { host: Duration::from_nanos(self.host_nanos.load(Relaxed)), device: *total }
    }
}
