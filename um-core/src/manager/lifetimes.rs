//! The beginning and the end of regions and buffers, and the endings that a failing driver cut short.

use std::sync::Arc;

use super::allocator::Region;
use super::shared::{Locked, Shared, State};
use crate::backend::{Home, RegionId, Span};
use crate::disk::WritableFile;
use crate::engine::{Input, RegionKind};
use crate::{Error, ErrorKind, Result, format_size};

/// A buffer of fewer pages than this shares its pages, unless it fills them exactly.
const SMALL_PAGES: u64 = 4;

/// An ending that failed. Its guard or buffer is gone, so nobody else could try it again: the
/// manager's next call does, in the order that they failed.
pub(super) enum Leftover {
    /// A lease with no fence. Its stream may be gone, so the whole device is waited for.
    Lease(u64),
    /// A view whose memory the host still has to itself.
    View(u64, Span),
    /// A buffer that the engine still holds.
    Buffer(Arc<Region>, Span),
    /// A region that the engine has given up, and the back end has not.
    Region(Arc<Region>),
}

impl State {
    /// Passes a result through, and after an error keeps what is left to do.
    pub(super) fn or_later<T>(
        &mut self,
        result: Result<T>,
        left: impl FnOnce() -> Leftover,
    ) -> Result<T> {
        result.inspect_err(|_| self.leftovers.push(left()))
    }
}

fn check_size(bytes: u64) -> Result<()> {
    if bytes <= RegionId::MAX_BYTES {
        return Ok(());
    }
    let (bytes, limit) = (format_size(bytes), format_size(RegionId::MAX_BYTES));
    Err(Error::invalid(format!("a buffer of {bytes} is past the limit of {limit}")))
}

impl Shared {
    /// The kind of arena for an ordinary buffer.
    pub fn kind_for(&self, bytes: u64) -> RegionKind {
        let page = self.page_bytes();
        let whole = bytes >= SMALL_PAGES * page || bytes > 0 && bytes.is_multiple_of(page);
        if whole { RegionKind::Paged } else { RegionKind::SmallBuffers }
    }

    /// Takes at least `bytes` of zeros from an arena.
    pub fn allocate(&self, bytes: u64, kind: RegionKind) -> Result<(Arc<Region>, Span)> {
        check_size(bytes)?;
        let mut state = self.lock()?;
        let bytes = state.allocator.footprint(bytes, kind);
        if matches!(kind, RegionKind::AlwaysMapped(_)) {
            self.check_mappable(&state, bytes)?;
        }
        let (region, span) = loop {
            if let Some(taken) = state.allocator.take(bytes, kind) {
                break taken;
            }
            self.release_unwanted(&mut state)?;
            let size = state.allocator.arena_size(bytes);
            let arena = self.reserve(&mut state, size, kind, Home::Pages)?;
            state.allocator.add_arena(&arena, bytes);
        };
        state.watchers.add(span);
        if matches!(kind, RegionKind::AlwaysMapped(_)) {
            let mapped = self
                .apply_patiently(&mut state, &Input::Allocate(span), |_| Ok(()))
                .and_then(|ready_at| self.drive(&mut state, ready_at))
                .and_then(|()| self.settle(&mut state, span, true));
            if let Err(error) = mapped {
                let _ = self.vacate(&mut state, &region, span);
                return Err(error);
            }
        } else if kind == RegionKind::Paged {
            self.apply(&mut state, &Input::Allocate(span))?;
        }
        Ok((region, span))
    }

    /// Makes a region for a file or adopted memory.
    pub fn attach(&self, bytes: u64, kind: RegionKind, home: Home) -> Result<Arc<Region>> {
        check_size(bytes)?;
        let mut state = self.lock()?;
        let region = match self.reserve(&mut state, bytes, kind, home.clone()) {
            Err(error)
                if error.kind() == ErrorKind::OutOfHostMemory && self.unstage(&mut state)? =>
            {
                self.reserve(&mut state, bytes, kind, home)
            }
            other => other,
        }?;
        state.watchers.add(region.span);
        if kind == RegionKind::File {
            self.mover.add_file(region.span.region());
        }
        Ok(region)
    }

    /// Makes a region for a writable file. `open` is called only if the back end can have one.
    pub fn attach_writable(
        &self,
        bytes: u64,
        blank: bool,
        open: impl FnOnce() -> Result<WritableFile>,
    ) -> Result<Option<Arc<Region>>> {
        check_size(bytes)?;
        drop(self.lock()?);
        self.flush_dropped();
        if self.abilities.coherent {
            let name = self.backend.name();
            let message = format!("the {name} back end has no writable files; choose cuda or sim");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let file = open()?;
        if bytes == 0 {
            return file.sync().map(|()| None);
        }
        let region = self.attach(bytes, RegionKind::WritableFile { blank }, Home::Pages)?;
        self.memory.disk.add_file(region.span.region(), Arc::new(file));
        Ok(Some(region))
    }

    pub(super) fn reserve(
        &self,
        state: &mut Locked<'_>,
        bytes: u64,
        kind: RegionKind,
        home: Home,
    ) -> Result<Arc<Region>> {
        let id = state.allocator.take_id();
        let reserved = self.unlocked(state, || self.backend.reserve(id, bytes, home.clone()));
        let entered = reserved.and_then(|addresses| {
            let entered = self.apply(state, &Input::Reserve { region: id, bytes, kind });
            entered.map(|_| addresses).inspect_err(|_| self.backend.release(id))
        });
        let addresses = entered.inspect_err(|_| state.allocator.return_id(id))?;
        state.tables.check_again();
        if kind.has_host_pages() {
            self.memory.stock.add_region(id, addresses.host);
        }
        Ok(state.allocator.add_region(Region { span: id.span(0, bytes), kind, home, addresses }))
    }

    /// Frees a buffer. After an error the device may still use its memory, which is kept for now.
    pub fn free(&self, region: &Arc<Region>, span: Span) -> Result<()> {
        self.backend.check_process()?;
        self.free_when_idle(&mut self.state.lock(), region, span)
    }

    fn free_when_idle(
        &self,
        state: &mut Locked<'_>,
        region: &Arc<Region>,
        span: Span,
    ) -> Result<()> {
        if matches!(region.kind, RegionKind::AlwaysMapped(_)) {
            let idle = self.unlocked(state, || self.backend.wait_until_idle());
            state.or_later(idle, || Leftover::Buffer(region.clone(), span))?;
        }
        self.vacate(state, region, span)
    }

    fn vacate(&self, state: &mut Locked<'_>, region: &Arc<Region>, span: Span) -> Result<()> {
        let left = || Leftover::Buffer(region.clone(), span);
        let settled = self.settle_before_erasing(state, span);
        state.or_later(settled, left)?;
        state.watchers.remove(span);
        if !region.kind.is_arena() {
            let ended = self.apply(state, &Input::Unreserve(span.region()));
            state.or_later(ended, left)?;
            return self.release(state, region);
        }
        let vacant = state.allocator.vacancy(region, span);
        let freed = self.apply(state, &Input::Free { span, vacant });
        let ready_at = state.or_later(freed, left)?;
        if let Some(paging) = self.backend.driver_paging() {
            paging.forget_advice(span);
        }
        if state.exposed {
            state.concealed_at = state.concealed_at.max(ready_at);
        }
        state.allocator.give_back(region, span, vacant);
        self.mover.wake();
        // An empty arena of managed memory can still hold pages. Any other holds only addresses.
        if self.abilities.coherent && vacant == region.span {
            self.release_unwanted(state)?;
        }
        Ok(())
    }

    fn release_unwanted(&self, state: &mut Locked<'_>) -> Result<()> {
        while let Some(arena) = state.allocator.take_unwanted() {
            self.apply(state, &Input::Unreserve(arena.span.region()))?;
            self.release(state, &arena)?;
        }
        Ok(())
    }

    /// Where faults can happen, a step may run without waiting for kernels. That is harmless when
    /// it moves bytes, but not when it erases them, so the wait comes before the decision.
    pub(super) fn settle_before_erasing(&self, state: &mut Locked<'_>, span: Span) -> Result<()> {
        if self.abilities.faults && state.exposed {
            self.settle(state, span, true)?;
        } else if self.abilities.faults {
            let users = self.mover.hazards().all(span);
            let erased = &mut state.users_of_erased;
            if erased.len() + users.len() > erased.capacity() {
                erased.retain(|fence| !fence.has_passed());
            }
            erased.extend(users);
        }
        Ok(())
    }

    /// Returns to the back end a region that the engine has given up.
    pub(super) fn release(&self, state: &mut Locked<'_>, region: &Arc<Region>) -> Result<()> {
        let id = region.span.region();
        let whole = id.span(0, region.span.len().next_multiple_of(self.page_bytes()));
        let idle = self.drain(state).and_then(|()| {
            let last_users = self.mover.hazards().all(whole);
            self.wait_for(state, &last_users)
        });
        state.or_later(idle, || Leftover::Region(region.clone()))?;
        self.mover.forget(whole);
        state.allocator.remove_region(id);
        self.memory.stock.forget(id);
        self.memory.disk.forget(id);
        self.unlocked(state, || {
            self.backend.release(id);
            Ok(())
        })?;
        state.allocator.return_id(id);
        Ok(())
    }

    #[cold]
    pub(super) fn finish_leftovers(&self, state: &mut Locked<'_>) -> Result<()> {
        let mut outcome = Ok(());
        for leftover in std::mem::take(&mut state.leftovers) {
            outcome = outcome.and(match leftover {
                Leftover::Lease(ticket) => {
                    let ended = self.unlocked(state, || self.backend.wait_until_idle());
                    self.close_after(state, ended, ticket, leftover)
                }
                Leftover::View(ticket, span) => {
                    let turns = self.turns();
                    let ended = self.unlocked(state, || turns.map_or(Ok(()), |t| t.end_view(span)));
                    self.close_after(state, ended, ticket, leftover)
                }
                Leftover::Buffer(region, span) => self.free_when_idle(state, &region, span),
                Leftover::Region(region) => self.release(state, &region),
            });
        }
        outcome
    }

    /// Closes a ticket if its use has `ended`, and otherwise leaves it for later.
    pub(super) fn close_after(
        &self,
        state: &mut State,
        ended: Result<()>,
        ticket: u64,
        left: Leftover,
    ) -> Result<()> {
        state.or_later(ended, || left)?;
        self.apply(state, &Input::Close(ticket)).map(drop)
    }
}
