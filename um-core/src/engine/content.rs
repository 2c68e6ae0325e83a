//! Which locations hold valid bytes, and the copies and zeroings that make them valid elsewhere.
//!
//! Nothing here can fail: callers first get the frames and host pages that the bytes need.

use super::Engine;
use super::access::Users;
use super::pool::State;
use crate::backend::{Locations, Span, Step};
use crate::policy::Page;
use crate::span_map::Runs;
use crate::{Device, EventKind, Location};

/// Host zeroing rounds out to this size, and zeros shorter than it between two copies are copied
/// with them. Together that moves a page of small buffers in one copy, not one for each.
const GRAIN: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Content {
    /// Where the bytes are valid.
    pub at: Locations,
    /// False while they are known to be zero, so that no copy needs keeping.
    pub written: bool,
}

impl Content {
    pub fn only_at(location: Location) -> Self {
        Self { at: Locations::only(location), written: true }
    }
}

impl Engine {
    pub(super) fn holds_data(&self, span: Span) -> bool {
        self.content.stored(span).any(|(_, content)| content.written)
    }

    /// Whether some of the bytes would be lost without the device's frame.
    pub(super) fn is_dirty(&self, span: Span, device: Device) -> bool {
        self.content.stored(span).any(|(_, content)| *content == Content::only_at(device.into()))
    }

    /// The locations where all of the bytes are valid.
    pub(super) fn valid_throughout(&self, span: Span) -> Locations {
        let runs = self.content.cover(span);
        let everywhere = |at: &Location| runs.iter().all(|(_, content)| content.at.contains(*at));
        let first = runs.first().map_or(Locations::NONE, |(_, content)| content.at);
        first.iter().filter(everywhere).fold(Locations::NONE, Locations::with)
    }

    /// Whether making the page valid on the device needs its host page.
    pub(super) fn needs_relay(&self, page: Page, to: Device) -> bool {
        let remote = |content: &Content| {
            content.written
                && !content.at.contains(Location::Host)
                && !content.at.contains(to.into())
        };
        !self.settings.peer_copies
            && self.content.stored(self.page_span(page)).any(|(_, content)| remote(content))
    }

    /// Makes bytes of one page valid at `to`.
    pub(super) fn make_valid(&mut self, page: Page, span: Span, to: Location) {
        let runs = self.content.cover(span);
        let from_host = |index: usize| {
            runs.get(index).is_some_and(|(_, content): &(Span, Content)| {
                content.written && content.at.contains(Location::Host) && !content.at.contains(to)
            })
        };
        let mut changed = false;
        for (index, &(run, content)) in runs.iter().enumerate() {
            if content.at.contains(to) {
                continue;
            }
            changed = true;
            let padding = run.len() < GRAIN
                && content.at.contains(Location::Host)
                && from_host(index.wrapping_sub(1))
                && from_host(index + 1);
            match content.at.iter().next().filter(|_| content.written || padding) {
                None => self.issue(page, Step::Zero { span: run, at: to }),
                Some(from @ Location::Device(_))
                    if to != Location::Host && !self.settings.peer_copies =>
                {
                    self.copy(page, run, from, Location::Host);
                    self.content
                        .update(run, |content| content.at = content.at.with(Location::Host));
                    self.copy(page, run, Location::Host, to);
                }
                Some(from) => self.copy(page, run, from, to),
            }
        }
        if changed {
            // Writes to coherent memory can go unseen, so its zeros are never made twice.
            let coherent = self.settings.coherent;
            self.content.update(span, |content| {
                *content =
                    Content { at: content.at.with(to), written: content.written || coherent };
            });
        }
    }

    /// Makes a whole page valid at `to`, apart from the bytes that others are writing.
    pub(super) fn fill(&mut self, page: Page, to: Location) {
        if self.is_in_heap(page) && !self.holds_data(self.page_span(page)) {
            return;
        }
        for (part, ()) in self.parts_without(self.page_bytes(page), |users| users.writing) {
            self.make_valid(page, part, to);
        }
    }

    /// Zeroes on the host the untouched bytes near `span`.
    pub(super) fn zero_around(&mut self, page: Page, span: Span) {
        let near = Span { start: span.start & !(GRAIN - 1), end: span.end.next_multiple_of(GRAIN) };
        for (run, content) in self.content.cover(near.clip(self.page_bytes(page))) {
            if !content.written {
                self.make_valid(page, run, Location::Host);
            }
        }
    }

    /// Copies to the host the bytes of a page that only this device has.
    pub(super) fn write_back(&mut self, page: Page, device: Device) {
        for (run, content) in self.content.cover(self.page_span(page)) {
            if content == Content::only_at(device.into()) {
                self.make_valid(page, run, Location::Host);
            }
        }
    }

    /// Records that the bytes, which are valid at `at`, may be written there.
    pub(super) fn mark_written(&mut self, span: Span, at: Location) {
        let only = Content::only_at(at);
        if self.content.stored(span).next() != Some((span, &only)) {
            self.content.set(span, only);
        }
    }

    /// Records that a location no longer has the bytes.
    pub(super) fn mark_absent(&mut self, span: Span, at: Location) {
        if self.content.stored(span).any(|(_, content)| content.at.contains(at)) {
            self.content.update(span, |content| content.at = content.at.without(at));
        }
    }

    /// The parts of `span` whose open leases and views are not `busy`.
    pub(super) fn parts_without(&self, span: Span, busy: impl Fn(&Users) -> bool) -> Runs<()> {
        let mut parts = Runs::<()>::new();
        for (run, _) in self.users.cover(span).into_iter().filter(|(_, users)| !busy(users)) {
            match parts.last_mut() {
                Some((last, ())) if last.end == run.start => last.end = run.end,
                _ => parts.push((run, ())),
            }
        }
        parts
    }

    fn copy(&mut self, page: Page, span: Span, from: Location, to: Location) {
        self.issue(page, Step::Copy { span, from, to });
        let on_card = |location| match location {
            Location::Device(device) if self.pools[device.0].slot(page).state != State::Staged => {
                Some(device)
            }
            _ => None,
        };
        match (on_card(from), on_card(to)) {
            (None, Some(to)) => self.note(EventKind::CopyToDevice, to, span),
            (Some(from), None) => self.note(EventKind::CopyToHost, from, span),
            (Some(_), Some(to)) => self.note(EventKind::CopyBetweenDevices, to, span),
            (None, None) => {}
        }
    }
}
