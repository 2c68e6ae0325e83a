//! Steps whose outcome is known only later, and comes back as an input.
//!
//! The engine says when an outcome is *due*, by its own counts, and the caller then waits for it.
//! Nobody polls, so the order of inputs does not depend on timing.

use std::collections::{BTreeMap, BTreeSet};

use super::{Engine, Input};
use crate::Result;
use crate::backend::Span;
use crate::policy::Page;

/// What a step with a late outcome does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaited {
    Write(Page),
    Read(Page),
    Size,
}

/// An outcome that the engine needs now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Due {
    /// Names it in [`Input::Outcome`].
    pub ticket: u64,
    /// How many steps must have run for its step to have.
    pub ready_at: u64,
    /// The page that its step is about.
    pub page: Span,
    /// What its step does.
    pub subject: Subject,
}

/// What an outcome is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// A write to disk.
    Write,
    /// A read from disk.
    Read,
    /// A packed size, which is given as [`Input::Packed`].
    Size,
}

#[derive(Default)]
pub(super) struct Late {
    next: u64,
    awaited: BTreeMap<u64, Awaited>,
    due: BTreeSet<u64>,
    /// Whether the last input failed only for now.
    pub blocked: bool,
}

impl Late {
    /// The ticket for a step that is about to be issued.
    pub fn expect(&mut self, awaited: Awaited) -> u64 {
        self.next += 1;
        self.awaited.insert(self.next, awaited);
        self.next
    }

    pub fn last_ticket(&self) -> u64 {
        self.next
    }

    /// Makes an outcome due.
    pub fn require(&mut self, ticket: u64) {
        self.due.insert(ticket);
    }

    pub fn any_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Stops waiting for an outcome.
    pub fn take(&mut self, ticket: u64) -> Option<Awaited> {
        self.due.remove(&ticket);
        self.awaited.remove(&ticket)
    }

    /// Oldest first.
    pub fn awaited(&self) -> impl Iterator<Item = (u64, Awaited)> {
        self.awaited.iter().map(|(ticket, awaited)| (*ticket, *awaited))
    }
}

impl Engine {
    /// An outcome to give it before `input`, if that is one that may need memory.
    pub fn due_before(&self, input: &Input) -> Option<Due> {
        if self.late.awaited.is_empty() {
            return None;
        }
        let ticket = self.late.due.first().copied().or_else(|| self.read_awaited_by(input))?;
        let (page, subject) = match self.late.awaited[&ticket] {
            Awaited::Write(page) => (page, Subject::Write),
            Awaited::Read(page) => (page, Subject::Read),
            Awaited::Size => return self.due_size(ticket),
        };
        Some(Due {
            ticket,
            ready_at: self.table[page].ready_at,
            page: self.page_span(page),
            subject,
        })
    }

    /// Whether this outcome has yet to be given.
    pub fn awaits(&self, ticket: u64) -> bool {
        self.late.awaited.contains_key(&ticket)
    }

    /// Whether the last input failed only for now: after the outcomes that are due, it gets further.
    pub fn is_blocked(&self) -> bool {
        self.late.blocked
    }

    /// An outcome that is no longer awaited, since its page has been freed, changes nothing.
    pub(super) fn take_outcome(&mut self, ticket: u64, value: u64) -> Result<u64> {
        match self.late.take(ticket) {
            Some(Awaited::Write(page)) => self.end_write(page, value > 0),
            Some(Awaited::Read(page)) => self.end_read(page, value > 0),
            Some(Awaited::Size) => return self.learn_size(ticket, value),
            None => {}
        }
        Ok(0)
    }
}
