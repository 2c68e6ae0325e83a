//! Endings that a failing driver cut short. Their guards and buffers are gone, so nobody else could
//! try them again: the manager's next call does, in the order that they failed.

use std::sync::Arc;

use super::regions::Region;
use super::shared::{Locked, Shared, State};
use crate::Result;
use crate::backend::Span;
use crate::engine::Input;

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

impl Shared {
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
                    let ended = self.unlocked(state, || self.backend.end_view(span));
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
