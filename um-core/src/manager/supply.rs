//! Answering the engine when it asks for memory, and noting the refusals for the recording.

use std::sync::Arc;

use super::stock::Stock;
use super::tables::Tables;
use super::waits::Stopwatch;
use crate::backend::{Backend, Frame, Quota, Span};
use crate::disk::Disk;
use crate::engine::Supply;
use crate::record::Refusal;
use crate::{Error, ErrorKind, Result, format_size};

/// The host memory that the engine asks for, and the mover gives back.
pub(super) struct Memory {
    pub stock: Arc<Stock>,
    pub pinned: Arc<Quota>,
    pub disk: Disk,
}

impl Memory {
    /// Gives back what a staged frame took.
    pub fn unstage(&self, bytes: u64) {
        self.pinned.remove(bytes);
        self.stock.take_back(bytes);
    }
}

/// The supply for one input.
pub(super) struct Machine<'a> {
    backend: &'a dyn Backend,
    memory: &'a Memory,
    stopwatch: &'a Stopwatch,
    tables: &'a Tables,
    page_bytes: u64,
    asked: u64,
    pub refusals: Vec<Refusal>,
}

impl<'a> Machine<'a> {
    pub fn new(
        backend: &'a dyn Backend,
        memory: &'a Memory,
        stopwatch: &'a Stopwatch,
        tables: &'a Tables,
        page_bytes: u64,
    ) -> Self {
        Self { backend, memory, stopwatch, tables, page_bytes, asked: 0, refusals: Vec::new() }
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
        if !pinned.add(bytes) {
            return Err(Error::new(
                ErrorKind::OutOfHostMemory,
                format!(
                    "the part of this lease that exceeds the budget must be staged in host memory, \
                     and passes the pinned limit of {}; lease it in chunks, or raise the limit",
                    format_size(pinned.limit())
                ),
            ));
        }
        let made = match self.memory.stock.lend(bytes) {
            true => self.backend.create_frame(frame),
            false => Err(Error::new(
                ErrorKind::OutOfHostMemory,
                "the host memory limit leaves no room to stage this lease",
            )),
        };
        made.inspect_err(|_| self.memory.unstage(bytes))
    }
}

impl Supply for Machine<'_> {
    fn frame(&mut self, frame: Frame) -> Result<()> {
        self.answer(|this| {
            this.tables.check_room()?;
            if frame.staged { this.stage(frame) } else { this.backend.create_frame(frame) }
        })
    }

    fn host_page(&mut self, _page: Span) -> Result<()> {
        self.answer(|this| {
            if this.backend.host_slots().is_some() {
                this.tables.check_room()?;
            }
            this.memory.stock.promise()
        })
    }
}
