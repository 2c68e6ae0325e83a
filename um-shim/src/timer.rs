//! Kernel times for a recording.
//!
//! A launch's time runs from the end of the one before on its stream, so it has the kernels that
//! needed no lease and the host's pauses in it. The wait for its pages is left out.

use std::collections::VecDeque;

use um_core::program::Heap;

use crate::abi::{Handle, Outcome};
use crate::driver::Event;

/// Finished launches are reported when this many are waiting.
const BATCH: usize = 256;

/// The events before a launch's waits, after them, and after its kernel.
struct Timing {
    number: u64,
    stream: Handle,
    events: Vec<Event>,
}

pub struct Timer {
    context: Handle,
    launches: u64,
    current: Vec<Event>,
    waiting: VecDeque<Timing>,
    /// The stream and the end of the last launch that was reported.
    last: Option<(Handle, Event)>,
    spare: Vec<Event>,
}

impl Timer {
    pub fn new(context: Handle) -> Self {
        let (launches, current, waiting, last, spare) = Default::default();
        Self { context, launches, current, waiting, last, spare }
    }

    /// Records the next of a launch's three events. A launch that lacks one gets no time.
    pub fn mark(&mut self, stream: Handle) {
        let event = self.spare.pop().map_or_else(|| Event::new(self.context, true), Ok);
        self.current.extend(event.ok().filter(|event| event.record(stream).is_ok()));
    }

    pub fn end_launch(&mut self, stream: Handle, heap: &Heap) {
        let events = std::mem::take(&mut self.current);
        self.waiting.push_back(Timing { number: self.launches, stream, events });
        self.launches += 1;
        if self.waiting.len().is_multiple_of(BATCH) {
            self.report(heap);
        }
    }

    /// Gives the heap the times of the launches that have finished.
    pub fn report(&mut self, heap: &Heap) {
        let finished = |timing: &Timing| timing.events.iter().next_back().map(Event::query);
        while self.waiting.front().is_some_and(|timing| finished(timing).is_none_or(|q| q.is_ok()))
            && let Some(Timing { number, stream, events }) = self.waiting.pop_front()
        {
            let Ok([asked, ready, done]) = <[Event; 3]>::try_from(events) else { continue };
            let before = self.last.take().filter(|(last, _)| *last == stream).map(|(_, end)| end);
            let pause: Outcome<f64> =
                before.as_ref().map_or(Ok(0.0), |end| end.seconds_until(&asked));
            if let (Ok(pause), Ok(kernel)) = (pause, ready.seconds_until(&done)) {
                // A manager that has failed says so at the next launch.
                let _ = heap.note_kernel_time(number, pause.max(0.0) + kernel);
            }
            self.spare.extend([asked, ready].into_iter().chain(before));
            self.last = Some((stream, done));
        }
    }
}
