//! Inputs that may have to wait for room on the host or for the disk, and loans of host memory.

use super::access::Relay;
use super::allocator::Region;
use super::shared::{Locked, Shared};
use crate::backend::Lender;
use crate::engine::{Input, Subject};
use crate::{Error, ErrorKind, Manager, Result};

/// The last errors of the disk. The engine knows only that a read or a write has failed.
#[derive(Default)]
pub(super) struct DiskErrors {
    read: Option<Error>,
    write: Option<Error>,
}

/// Host memory outside the pages that counts against the limit, until this is dropped.
pub(crate) struct Loan {
    manager: Manager,
    bytes: u64,
}

impl Loan {
    /// `None` where the manager cannot be called: in a forked child, a policy or a kernel.
    pub fn take(manager: &Manager, bytes: u64) -> Result<Option<Self>> {
        let shared = manager.shared();
        if shared.backend.check_process().is_err() || shared.is_reentered() {
            return Ok(None);
        }
        let mut state = shared.enter()?;
        shared.borrow(&mut state, bytes)?;
        state.copied_bytes += bytes;
        Ok(Some(Self { manager: manager.clone(), bytes }))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let shared = self.manager.shared();
        if shared.backend.check_process().is_ok() && shared.is_in_engine() {
            let same = Self { manager: self.manager.clone(), bytes: self.bytes };
            super::hand_off(move || drop(same));
        } else if let Ok(()) = shared.backend.check_process() {
            let mut state = shared.state.lock();
            state.copied_bytes -= self.bytes;
            shared.repay(&mut state, self.bytes);
            drop(state);
            shared.flush_dropped();
        }
    }
}

impl Lender for Relay {
    fn lend(&self, bytes: u64) -> bool {
        let Ok(shared) = self.shared() else { return false };
        let Ok(mut state) = shared.enter() else { return false };
        if shared.borrow(&mut state, bytes).is_err() {
            return false;
        }
        // Unlike a view's, this loan may last as long as the manager.
        let takes_last =
            state.engine.passing_host_pages() == 0 && shared.host_limit >= shared.page_bytes();
        if takes_last {
            shared.repay(&mut state, bytes);
        }
        !takes_last
    }
}

impl Shared {
    /// Like `apply`, for an input that may need host memory or bytes that are on disk. `prepare`
    /// runs right before each attempt, and may unlock the state to wait.
    ///
    /// A refusal is final only the second time: freed memory counts until its release has run, and
    /// the cause of an earlier failure of the disk may have passed.
    pub(super) fn apply_patiently(
        &self,
        state: &mut Locked<'_>,
        input: &Input,
        mut prepare: impl FnMut(&mut Locked<'_>) -> Result<()>,
    ) -> Result<u64> {
        state.admit(input)?;
        let mut refused = false;
        loop {
            self.repay(state, self.memory.pinned.take_returned());
            self.take_outcomes(state, input)?;
            prepare(state)?;
            let error = match self.apply(state, input) {
                Err(_) if state.engine.is_blocked() => continue,
                Err(error)
                    if matches!(error.kind(), ErrorKind::OutOfHostMemory | ErrorKind::Io) =>
                {
                    error
                }
                other => return other,
            };
            if std::mem::replace(&mut refused, true) {
                return Err(self.explain(state, input, error));
            }
            self.free_spare_pages(state)?;
            if state.engine.has_failed_writes() {
                self.apply(state, &Input::RetryWrites)?;
            }
        }
    }

    /// Gives the engine the outcomes that it needs before `input`.
    fn take_outcomes(&self, state: &mut Locked<'_>, input: &Input) -> Result<()> {
        while let Some(due) = state.engine.due_before(input) {
            self.drive(state, due.ready_at)?;
            if due.subject == Subject::Size {
                self.take_size(state, due)?;
                continue;
            }
            let wait = || self.stopwatch.time(|| self.memory.disk.outcome(due.page));
            let outcome = self.unlocked(state, wait);
            self.health.check()?;
            if let Err(error) = &outcome {
                tracing::warn!(%error, "a page stays where it was");
                let DiskErrors { read, write } = &mut state.disk_errors;
                *(if due.subject == Subject::Write { write } else { read }) = Some(error.clone());
            }
            self.apply(
                state,
                &Input::Outcome { ticket: due.ticket, value: outcome.is_ok().into() },
            )?;
        }
        Ok(())
    }

    /// Puts the disk's own error, which names the file, in place of the engine's.
    fn explain(&self, state: &Locked<'_>, input: &Input, error: Error) -> Error {
        let DiskErrors { read, write } = &state.disk_errors;
        let cause = match error.kind() {
            ErrorKind::Io if matches!(input, Input::Flush(_)) => write.clone(),
            ErrorKind::Io => read.clone(),
            _ => write.clone().filter(|_| state.engine.has_failed_writes()).map(|cause| {
                Error::with_source(ErrorKind::Io, "the host memory limit is reached", cause)
            }),
        };
        cause.unwrap_or(error)
    }

    /// Runs the releases that are queued, and frees the host pages beyond the limit.
    fn free_spare_pages(&self, state: &mut Locked<'_>) -> Result<()> {
        self.drain(state)?;
        self.wait_for(state, &self.memory.stock.users_of_spares())?;
        self.health.watch(self.memory.stock.shrink())
    }

    fn borrow(&self, state: &mut Locked<'_>, bytes: u64) -> Result<()> {
        self.apply_patiently(state, &Input::BorrowHost(bytes), |_| Ok(()))?;
        if self.memory.stock.lend(bytes) {
            return Ok(());
        }
        self.free_spare_pages(state).inspect_err(|_| self.repay(state, bytes))
    }

    fn repay(&self, state: &mut Locked<'_>, bytes: u64) {
        if bytes > 0 {
            self.memory.stock.take_back(bytes);
            let _ = self.apply(state, &Input::RepayHost(bytes));
        }
    }

    /// Frees the staged frames that ended leases have left. Returns whether there were any.
    pub(super) fn unstage(&self, state: &mut Locked<'_>) -> Result<bool> {
        let idle = state.engine.idle_staged_pages();
        for &page in &idle {
            self.apply(state, &Input::Evict(page))?;
        }
        self.drain(state).map(|()| !idle.is_empty())
    }

    /// Whether a region's pages can go to a disk.
    pub fn has_disk_for(&self, region: &Region) -> bool {
        self.memory.disk.serves(region.span.region())
    }
}
