//! The manager's side of a program's heap: each call is an input, its steps, and then its waits.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Region;
use super::hazards::Fences;
use super::page_hazards::PageHazards;
use super::shared::{Locked, Shared};
use crate::backend::{Home, Span, Stream};
use crate::engine::{HeapInput, Input, RegionKind};
use crate::{Device, Error, Result};

impl Shared {
    pub fn begin_heap(&self, bytes: u64) -> Result<Arc<Region>> {
        let mut state = self.lock()?;
        let region = self.reserve(&mut state, bytes, RegionKind::SmallBuffers, Home::Pages)?;
        let (host_limit, planned) = (self.host_limit, self.header.policy == "auto");
        let begin = HeapInput::Begin { region: region.span.region(), host_limit, planned };
        let begun = self.apply(&mut state, &Input::Heap(begin));
        if let Err(error) = begun.and_then(|_| self.backend.map_lazily(region.span)) {
            drop(state);
            return self.end_heap(&region).and(Err(error));
        }
        self.memory.stock.add_heap(region.span.region());
        self.mover.hazards().heap = Some(PageHazards::new(region.span, self.page_bytes()));
        Ok(region)
    }

    pub fn end_heap(&self, region: &Arc<Region>) -> Result<()> {
        let mut state = self.lock()?;
        self.apply(&mut state, &Input::Unreserve(region.span.region()))?;
        self.release(&mut state, region)
    }

    fn pages<T: Default>(&self, call: impl FnOnce(&mut PageHazards) -> T) -> T {
        self.mover.hazards().heap.as_mut().map(call).unwrap_or_default()
    }

    /// Begins a block, which is ready for kernels unless the heap pages. Returns whether it does.
    pub fn allocate_block(&self, block: Span) -> Result<bool> {
        let mut state = self.lock()?;
        let input = Input::Heap(HeapInput::Allocate(block));
        state.admit(&input)?;
        let mut allocate = || {
            let ready_at = self.apply(&mut state, &input)?;
            // Pages that kernels could use before need no second look.
            if !state.engine.is_paging() && state.heap_settled_at.is_none_or(|at| ready_at > at) {
                let unknown = state.heap_settled_at.is_none();
                let pages = if unknown { self.pages(|pages| pages.heap) } else { block };
                let (_, queued) = self.mover.counts();
                self.drive(&mut state, queued)?;
                self.make_usable(&mut state, pages)?;
                state.heap_settled_at = Some(queued);
            }
            Ok(())
        };
        if let Err(error) = allocate() {
            state.heap_settled_at = None;
            // Also after a refusal, which a replay with more room does not meet.
            let _ = self.apply(&mut state, &Input::Heap(HeapInput::Free(block)));
            return Err(error);
        }
        Ok(state.engine.is_paging())
    }

    /// Returns when any stream can use these pages, whose steps have been started.
    fn make_usable(&self, state: &mut Locked<'_>, block: Span) -> Result<()> {
        self.unlocked(state, || self.backend.grant_access(block))?;
        self.wait_for_block(state, block)
    }

    fn wait_for_block(&self, state: &mut Locked<'_>, block: Span) -> Result<()> {
        let fences = self.mover.hazards().all(block);
        self.wait_for(state, &fences)
    }

    pub fn free_block(&self, block: Span) -> Result<()> {
        self.backend.check_process()?;
        let mut state = self.enter()?;
        self.apply(&mut state, &Input::Heap(HeapInput::Free(block)))?;
        if state.engine.is_paging() {
            self.pages(|pages| pages.free(block));
        }
        Ok(())
    }

    /// Returns when any stream can use the block with no further ordering.
    pub fn pin_block(&self, block: Span) -> Result<()> {
        let mut state = self.lock()?;
        let input = Input::Heap(HeapInput::Pin(block));
        let ready_at = self.apply_patiently(&mut state, &input, |_| Ok(()))?;
        if !state.engine.is_paging() {
            return Ok(());
        }
        self.drive(&mut state, ready_at)?;
        self.make_usable(&mut state, block)
    }

    /// Gives the engine a [`HeapInput::Launch`], and makes the stream wait until `spans` are ready.
    pub fn open_launch(
        &self,
        launch: &Input,
        spans: impl Iterator<Item = Span>,
        stream: &Stream,
    ) -> Result<()> {
        if !self.backend.accepts(stream) || stream.device() != Device(0) {
            return Err(Error::invalid("the stream is not one of the heap's device"));
        }
        let mut state = self.lock()?;
        let ready_at = self.apply_patiently(&mut state, launch, |_| Ok(()))?;
        if !state.engine.is_paging() {
            return Ok(());
        }
        let ordered = self.order_launch(&mut state, ready_at, spans, stream);
        if ordered.is_err() {
            self.pages(PageHazards::close);
            let _ = self.apply(&mut state, &Input::Heap(HeapInput::End));
        }
        ordered
    }

    fn order_launch(
        &self,
        state: &mut Locked<'_>,
        ready_at: u64,
        spans: impl Iterator<Item = Span>,
        stream: &Stream,
    ) -> Result<()> {
        self.drive(state, ready_at)?;
        let (lane, mut fences) = (stream.queue().lane(), Fences::new());
        let closed: SmallVec<[Span; 8]> =
            self.pages(|pages| spans.filter(|span| pages.open(*span, lane, &mut fences)).collect());
        for span in closed {
            self.unlocked(state, || self.stopwatch.time(|| self.backend.grant_access(span)))?;
            self.pages(|pages| pages.granted(span));
        }
        if fences.is_empty() {
            return Ok(());
        }
        self.unlocked(state, || self.stopwatch.hold_up(stream, &fences))
    }

    /// Ends a launch, and starts the moves that were waiting for it to be queued.
    pub fn close_launch(&self, spans: impl Iterator<Item = Span>, stream: &Stream) -> Result<()> {
        self.backend.check_process()?;
        let mut state = self.enter()?;
        if state.engine.is_paging() {
            match stream.queue().record() {
                Ok(fence) if !self.synchronous => self.pages(|pages| {
                    spans.for_each(|span| pages.launched(span, &fence));
                    pages.close();
                }),
                // With no fence, the work must have ended. If that is unknown too, it stays open.
                _ => {
                    self.unlocked(&mut state, || stream.synchronize())?;
                    self.pages(PageHazards::close);
                }
            }
        }
        self.apply(&mut state, &Input::Heap(HeapInput::End))?;
        self.drive(&mut state, 0)
    }

    /// Waits for the heap's moves, and takes the device's access to all of it but `kept`.
    pub fn isolate(&self, heap: Span, kept: &[Span]) -> Result<()> {
        let mut state = self.lock()?;
        if !state.engine.is_paging() || self.abilities.coherent {
            return Ok(());
        }
        self.drain(&mut state)?;
        self.wait_for_block(&mut state, heap)?;
        self.pages(PageHazards::isolated);
        self.unlocked(&mut state, || self.backend.revoke_access(heap, kept))
    }

    pub fn stop_working_ahead(&self) {
        self.backend.map_ahead(false);
        self.memory.stock.close();
    }

    pub fn note_kernel_time(&self, launch: u64, nanoseconds: u64) -> Result<()> {
        self.backend.check_process()?;
        let input = Input::Heap(HeapInput::KernelTime { launch, nanoseconds });
        self.apply(&mut *self.enter()?, &input).map(drop)
    }
}
