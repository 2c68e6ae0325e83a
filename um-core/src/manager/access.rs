//! Leases, views, faults and explicit moves: each is an input, its steps, and then its waits.

use std::sync::{Arc, OnceLock, Weak};

use super::hazards::Fences;
use super::lifetimes::Leftover;
use super::mover::Opening;
use super::shared::{Locked, Shared, State};
use crate::backend::{DriverPaging, Fault, FaultHandler, Span, Stream};
use crate::engine::{Input, Ranges, RegionKind, over_limit};
use crate::{Access, Advice, Device, Error, ErrorKind, Location, Residence, Result, Stats};

impl State {
    /// A new ticket, and the input that opens it.
    fn opening(
        &mut self,
        at: Location,
        ranges: Ranges,
        asked: Option<&[(u64, u64)]>,
    ) -> (u64, Input) {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        match asked {
            Some(asked) => (ticket, Input::OpenRows { ticket, at, ranges, asked: asked.to_vec() }),
            None => (ticket, Input::Open { ticket, at, ranges }),
        }
    }
}

impl Shared {
    /// Opens a lease, and makes the stream wait until its ranges are ready. Returns its ticket.
    pub fn open_lease(
        &self,
        ranges: &Ranges,
        asked: Option<&[(u64, u64)]>,
        stream: &Stream,
    ) -> Result<u64> {
        let _span = tracing::trace_span!("lease", ?ranges).entered();
        if !self.backend.accepts(stream) {
            let name = self.backend.name();
            return Err(Error::invalid(format!("the stream is not one of this {name} manager's")));
        }
        self.backend.check_process()?;
        stream.queue().admit(ranges)?;
        self.open_admitted(ranges, asked, stream)
            .inspect_err(|_| _ = stream.queue().dismiss(ranges))
    }

    fn open_admitted(
        &self,
        ranges: &Ranges,
        asked: Option<&[(u64, u64)]>,
        stream: &Stream,
    ) -> Result<u64> {
        let (device, lane) = (stream.device(), stream.queue().lane());
        let mut state = self.lock()?;
        for &(span, _) in ranges.iter().filter(|(span, _)| span.len() > self.host_limit) {
            if state.allocator.kind_of(span).is_some_and(RegionKind::has_host_pages) {
                self.check_mappable(&state, span.len())?;
            }
        }
        let mut retried = false;
        let ticket = loop {
            let (ticket, input) = state.opening(device.into(), ranges.clone(), asked);
            let ready_at = self.apply_patiently(&mut state, &input, |state| {
                let mut erased = ranges.iter().filter(|(_, access)| *access == Access::Overwrite);
                erased.try_for_each(|(span, _)| self.settle_before_erasing(state, *span))?;
                self.check_turn(state, device.into())
            })?;
            let lease = Opening { ranges, stream, stopwatch: &self.stopwatch };
            let started = self.finish(&mut state, ready_at, Some(&lease));
            self.unless_failed(&mut state, ticket, started)?;
            // Every range is checked, so that one more attempt reads all that failed.
            let mut read = Ok(());
            for &(span, _) in ranges {
                read = read.and(self.check_file_reads(&mut state, span, device));
            }
            match self.unless_failed(&mut state, ticket, read) {
                // A file read that failed may have been an earlier call's, whose cause has passed.
                Err(_) if !retried => retried = true,
                outcome => break outcome?,
            }
        };

        let (mut fences, hazards) = (Fences::new(), self.mover.hazards());
        for &(span, access) in ranges {
            hazards.collect(span, access.writes(), Some(lane), &mut fences);
        }
        drop(hazards);
        if fences.is_empty() {
            return Ok(ticket);
        }
        let ordered = self.unlocked(&mut state, || self.stopwatch.hold_up(stream, &fences));
        self.unless_failed(&mut state, ticket, ordered)
    }

    /// Ends a lease. Its pages are reused only after the work queued on the stream so far.
    pub fn close_lease(&self, ticket: u64, ranges: &Ranges, stream: &Stream) -> Result<()> {
        let _span = tracing::trace_span!("release", ?ranges).entered();
        let mut state = self.enter()?;
        state.or_later(stream.queue().dismiss(ranges), || Leftover::Lease(ticket))?;
        // Recording under the lock keeps each lane's fences in order in the hazard table.
        let ended = match stream.queue().record() {
            Ok(fence) if !self.synchronous => {
                let mut hazards = self.mover.hazards();
                for &(span, access) in ranges {
                    hazards.released(span, access.writes(), &fence);
                }
                Ok(())
            }
            // With no fence, the work must have ended. If that is unknown too, the lease stays open.
            _ => self.unlocked(&mut state, || stream.synchronize()),
        };
        self.close_after(&mut state, ended, ticket, Leftover::Lease(ticket))
    }

    /// Opens a view, and waits until the host can use its bytes. Returns its ticket.
    pub fn open_view(&self, span: Span, access: Access) -> Result<u64> {
        let _span = tracing::trace_span!("view", ?span, ?access).entered();
        let mut state = self.lock()?;
        if span.len() > self.host_limit
            && state.allocator.kind_of(span).is_some_and(RegionKind::has_host_pages)
        {
            return Err(over_limit(self.host_limit));
        }
        let (ticket, input) =
            state.opening(Location::Host, Ranges::from_elem((span, access), 1), None);
        let ready_at = self.apply_patiently(&mut state, &input, |state| {
            if state.allocator.is_always_mapped(span) {
                self.quiesce(state)?;
            }
            // A fault can cut a step's wait short, and a view's bytes cannot fault to make up for it.
            if self.abilities.faults {
                self.settle(state, span, access.writes())?;
            }
            self.check_turn(state, Location::Host)
        })?;
        let ready = self.finish(&mut state, ready_at, None).and_then(|()| {
            let mut fences = Fences::new();
            self.mover.hazards().collect(span, access.writes(), None, &mut fences);
            self.wait_for(&mut state, &fences)?;
            self.unlocked(&mut state, || {
                if self.memory.disk.is_busy(span) {
                    self.stopwatch.time(|| self.memory.disk.wait(span));
                }
                self.memory.stock.show(span)
            })?;
            let Some(turns) = self.turns() else { return Ok(()) };
            self.quiesce(&mut state)?;
            self.unlocked(&mut state, || turns.begin_view(span))
        });
        self.unless_failed(&mut state, ticket, ready)
    }

    /// Ends a view. The bytes of an always-mapped buffer are back on the device when it returns.
    pub fn close_view(&self, ticket: u64, span: Span) -> Result<()> {
        self.backend.check_process()?;
        // After an error the view stays open, which keeps leases off memory that is the host's.
        let ended = self.turns().map_or(Ok(()), |turns| turns.end_view(span));
        let mut state = self.enter()?;
        state.or_later(ended, || Leftover::View(ticket, span))?;
        let ready_at = self.apply(&mut state, &Input::Close(ticket))?;
        if state.allocator.is_always_mapped(span) {
            self.check_not_in_kernel().inspect_err(|_| self.mover.wake())?;
            let mut hand_back = || {
                self.drive(&mut state, ready_at)?;
                self.settle(&mut state, self.whole_pages(span), true)
            };
            // A guard's drop has nobody to report to, and kernels may start with no further call.
            hand_back().or_else(|_| hand_back())?;
        }
        Ok(())
    }

    /// Fails if the device's copy of these bytes could not be read from their file. The next lease
    /// then reads them again.
    fn check_file_reads(&self, state: &mut Locked<'_>, span: Span, device: Device) -> Result<()> {
        if state.allocator.kind_of(span) != Some(RegionKind::File) {
            return Ok(());
        }
        let mut outcome = Ok(());
        for (run, fence) in self.mover.unchecked_reads(span, device) {
            match self.unlocked(state, || Ok(self.stopwatch.time(|| fence.failure())))? {
                Some(error) => {
                    self.apply(state, &Input::Invalidate(run, device))?;
                    outcome = Err(error);
                }
                None => self.mover.confirm_read(run, device, &fence),
            }
        }
        self.health.watch(outcome)
    }

    /// On platforms where the host and kernels must take turns, what gives memory to the host.
    pub(super) fn turns(&self) -> Option<&dyn DriverPaging> {
        self.backend.driver_paging().filter(|_| !self.abilities.concurrent)
    }

    fn unless_failed(&self, state: &mut State, ticket: u64, outcome: Result<()>) -> Result<u64> {
        if outcome.is_err() {
            let _ = self.apply(state, &Input::Close(ticket));
        }
        outcome.map(|()| ticket)
    }

    fn finish(&self, state: &mut Locked<'_>, ready_at: u64, lease: Option<&Opening>) -> Result<()> {
        if self.synchronous { self.quiesce(state) } else { self.drive_for(state, ready_at, lease) }
    }

    /// On platforms where the host and kernels must take turns, refuses a use out of turn.
    fn check_turn(&self, state: &State, at: Location) -> Result<()> {
        if self.abilities.concurrent {
            return Ok(());
        }
        let (leases, views) = state.engine.open_sides();
        if if at == Location::Host { leases } else { views } {
            let message = "this platform has no concurrent managed access, so views and leases \
                           cannot be open at once; end the others first";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }

    /// Refuses at once what could only fail after filling all of the memory.
    pub(super) fn check_mappable(&self, state: &State, bytes: u64) -> Result<()> {
        let budgets =
            (0..self.abilities.devices).filter_map(|n| state.engine.budget(Device(n)).ok());
        if bytes > self.host_limit.saturating_add(budgets.max().unwrap_or(0)) {
            return Err(over_limit(self.host_limit));
        }
        Ok(())
    }

    fn whole_pages(&self, span: Span) -> Span {
        let page = self.page_bytes();
        Span { start: span.start / page * page, end: span.end.next_multiple_of(page) }
    }

    /// Runs a prefetch, an eviction or a discard of `span`. It only starts the work, except on an
    /// always-mapped buffer, where kernels have no lease to wait for it.
    pub fn command(&self, span: Span, input: &Input) -> Result<()> {
        let _span = tracing::trace_span!("command", ?input).entered();
        let mut state = self.lock()?;
        let always_mapped = state.allocator.is_always_mapped(span);
        let ready_at = self.apply_patiently(&mut state, input, |state| match input {
            _ if always_mapped => self.quiesce(state),
            Input::Discard(_) => self.settle_before_erasing(state, span),
            _ => Ok(()),
        });
        if always_mapped {
            // Pages may have moved before an error too.
            self.quiesce(&mut state)?;
        }
        // Raw pointers see discarded bytes until their pages have been concealed.
        let wait = state.exposed && matches!(input, Input::Discard(_));
        ready_at.and_then(|ready_at| self.finish(&mut state, if wait { ready_at } else { 0 }, None))
    }

    pub fn advise(&self, span: Span, advice: Advice, set: bool) -> Result<()> {
        self.command(span, &Input::Advise(span, advice, set))?;
        if let Some(paging) = self.backend.driver_paging()
            && !span.is_empty()
            && !paging.advise(span, advice, set)?
        {
            self.state.lock().watchers.ignored_hints += 1;
        }
        Ok(())
    }

    pub fn check_writable(&self, span: Span) -> Result<()> {
        self.lock()?.engine.check_use(span, Access::Write)
    }

    pub fn residency(&self, span: Span, device: Device) -> Result<Vec<Residence>> {
        self.enter()?.engine.residency(span, device)
    }

    pub fn buffer_stats(&self, buffer: Span) -> Stats {
        let Some(state) = self.enter_or_panic() else { return Stats::default() };
        Stats {
            resident_bytes: state.engine.resident_bytes(buffer),
            ..state.watchers.stats(buffer)
        }
    }

    /// Notes that accesses may now come with no lease or view. Their faults let steps overtake
    /// kernels, so it waits for the kernels whose bytes have been erased without a wait.
    pub fn expose(&self) -> Result<()> {
        let mut state = self.lock()?;
        state.exposed = true;
        let users = state.users_of_erased.clone();
        self.wait_for(&mut state, &users)?;
        state.users_of_erased.clear();
        let concealed_at = state.concealed_at;
        self.drive(&mut state, concealed_at)
    }
}

/// Takes the back end's faults and loans. It exists before the manager, which the back end is part of.
#[derive(Default)]
pub(super) struct Relay(pub OnceLock<Weak<Shared>>);

impl Relay {
    pub fn shared(&self) -> Result<Arc<Shared>> {
        let shared = self.0.get().and_then(Weak::upgrade);
        shared.ok_or_else(|| Error::invalid("the buffer's manager has been dropped"))
    }
}

impl FaultHandler for Relay {
    fn fault(&self, fault: Fault) -> Result<()> {
        let _span = tracing::trace_span!("fault", ?fault).entered();
        let shared = self.shared()?;
        // Not `lock`, which may wait for the device, and so for the kernel that faulted.
        let mut state = shared.enter()?;
        shared.health.check()?;
        let byte = Span { start: fault.address, end: fault.address + 1 };
        let ready_at = shared.apply_patiently(&mut state, &Input::Fault(fault), |_| Ok(()))?;
        shared.unlocked(&mut state, || {
            shared.stopwatch.time(|| shared.mover.run_to(ready_at, None))
        })?;
        let device = match fault.by {
            Location::Device(device) => device,
            Location::Host => Device(0),
        };
        shared.check_file_reads(&mut state, shared.whole_pages(byte), device)
    }

    fn work_ahead(&self, is_idle: &dyn Fn() -> bool) {
        if let Ok(shared) = self.shared() {
            shared.mover.run_while(is_idle);
        }
    }
}
