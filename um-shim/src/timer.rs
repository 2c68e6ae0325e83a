//! Kernel times for a recording.
//!
//! A launch's time runs from the end of its wait for pages to the start of the next launch's, so it
//! has the kernels that needed no lease and the host's pauses in it. Where the program changes
//! between streams, it ends with the launch's own kernel instead.

use std::collections::VecDeque;

use um_core::program::Heap;

use crate::abi::{Code, Handle};
use crate::driver::Event;

/// Finished launches are looked for once in this many.
const BATCH: u64 = 16;
/// After a change of stream, this many launches mark their own ends.
const CAUTION: u64 = 256;

struct Timing {
    number: u64,
    stream: Handle,
    start: Option<Event>,
    end: Option<Event>,
}

pub struct Timer {
    context: Handle,
    launches: u64,
    cautious_until: u64,
    waiting: VecDeque<Timing>,
    spare: Vec<Event>,
}

impl Timer {
    pub fn new(context: Handle) -> Self {
        Self {
            context,
            launches: 0,
            cautious_until: 0,
            waiting: VecDeque::new(),
            spare: Vec::new(),
        }
    }

    /// A launch that lacks one of its events gets no time.
    fn mark(&mut self, stream: Handle) -> Option<Event> {
        let event = self.spare.pop().map_or_else(|| Event::new(self.context, true), Ok);
        event.ok().filter(|event| event.record(stream).is_ok())
    }

    /// Ends the last launch's time, if it was on this stream and has no end yet.
    fn close(&mut self, stream: Handle) {
        if let Some(mut last) = self.waiting.pop_back() {
            if last.stream == stream && last.end.is_none() {
                last.end = self.mark(stream);
            }
            self.waiting.push_back(last);
        }
    }

    pub fn before_waits(&mut self, stream: Handle) {
        if self.waiting.back().is_some_and(|last| last.stream != stream) {
            self.cautious_until = self.launches + CAUTION;
        }
        self.close(stream);
    }

    pub fn after_waits(&mut self, stream: Handle) {
        let start = self.mark(stream);
        self.waiting.push_back(Timing { number: self.launches, stream, start, end: None });
        self.launches += 1;
    }

    pub fn after_kernel(&mut self, stream: Handle, heap: &Heap) {
        if self.launches < self.cautious_until {
            self.close(stream);
        }
        if self.launches.is_multiple_of(BATCH) {
            self.report(heap);
        }
    }

    /// Gives the heap the times of the launches that have finished. The last one stays.
    pub fn report(&mut self, heap: &Heap) {
        while self.waiting.len() > 1
            && let Some(Timing { number, start, end, .. }) = self.waiting.front()
        {
            match start.as_ref().zip(end.as_ref()).map(|(start, end)| start.seconds_until(end)) {
                Some(Err(Code::NOT_READY)) => return,
                // A manager that has failed says so at the next launch.
                Some(Ok(seconds)) => drop(heap.note_kernel_time(*number, seconds)),
                _ => {}
            }
            let finished = self.waiting.pop_front().into_iter();
            self.spare.extend(finished.flat_map(|timing| [timing.start, timing.end]).flatten());
        }
    }
}
