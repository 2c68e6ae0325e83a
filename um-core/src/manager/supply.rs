//! Answering the engine when it asks for memory, and noting the refusals for the recording.

use std::sync::Arc;

use super::stock::Stock;
use super::waits::Stopwatch;
use crate::backend::{Backend, Frame, Quota, Span};
use crate::engine::Supply;
use crate::record::Refusal;
use crate::{Error, ErrorKind, Result, format_size};

/// The host memory that the engine asks for, and the mover gives back.
pub(super) struct Memory {
    pub stock: Arc<Stock>,
    pub pinned: Arc<Quota>,
}

/// The supply for one input.
pub(super) struct Machine<'a> {
    backend: &'a dyn Backend,
    memory: &'a Memory,
    stopwatch: &'a Stopwatch,
    page_bytes: u64,
    asked: u64,
    pub refusals: Vec<Refusal>,
}

impl<'a> Machine<'a> {
    pub fn new(
        backend: &'a dyn Backend,
        memory: &'a Memory,
        stopwatch: &'a Stopwatch,
        page_bytes: u64,
    ) -> Self {
        Self { backend, memory, stopwatch, page_bytes, asked: 0, refusals: Vec::new() }
    }

    fn answer(&mut self, make: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let result = self.stopwatch.time(|| make(self));
        if let Err(error) = &result {
            self.refusals.push(Refusal { request: self.asked, kind: error.kind() });
        }
        self.asked += 1;
        result
    }

    fn stage(&self, frame: Frame) -> Result<()> {
        let (pinned, bytes) = (&self.memory.pinned, self.page_bytes);
        if !pinned.take(bytes) {
            return Err(Error::new(
                ErrorKind::OutOfHostMemory,
                format!(
                    "the part of this lease that exceeds the budget must be staged in host memory, \
                     and passes the pinned limit of {}; lease it in chunks, or raise the limit",
                    format_size(pinned.limit())
                ),
            ));
        }
        self.backend.create_frame(frame).inspect_err(|_| pinned.give_back(bytes))
    }
}

impl Supply for Machine<'_> {
    fn frame(&mut self, frame: Frame) -> Result<()> {
        self.answer(
            |this| if frame.staged { this.stage(frame) } else { this.backend.create_frame(frame) },
        )
    }

    fn host_page(&mut self, page: Span) -> Result<()> {
        self.answer(|this| this.memory.stock.promise(page))
    }
}
