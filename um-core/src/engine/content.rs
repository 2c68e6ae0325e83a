//! Which places hold valid bytes, and the copies and zeroings that make them valid elsewhere.
//!
//! Nothing here can fail: callers first get the frames and host pages that the bytes need, and bring
//! them off the disk.

use smallvec::SmallVec;

use super::Engine;
use super::access::Users;
use super::place::{Place, Places};
use super::pool::State;
use crate::backend::{Locations, Span, Step};
use crate::policy::Page;
use crate::span_map::Runs;
use crate::{Device, EventKind, Location};

/// Host zeroing rounds out to this size, and zeros shorter than it between two copies are copied
/// with them. Together that moves a page of small buffers in one copy, not one for each.
const GRAIN: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(Rust, packed(2))]
pub(super) struct Content {
    /// Where the bytes are valid.
    pub at: Places,
    /// False while they are known to be zero, so that no copy needs keeping.
    pub written: bool,
}

impl Content {
    pub fn only_at(location: Location) -> Self {
        Self { at: Places::only(location), written: true }
    }

    pub fn is_only_on_disk(self) -> bool {
        self.written && { self.at } == Places::only(Place::Disk)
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
        let all = self.devices().map(Location::from).chain([Location::Host]);
        all.filter(everywhere).fold(Locations::NONE, Locations::with)
    }

    /// Whether making the page valid on the device needs its host page.
    pub(super) fn needs_relay(&self, page: Page, to: Device) -> bool {
        let remote = |content: &Content| {
            content.written
                && matches!(content.at.source(), Some(Location::Device(_)))
                && !content.at.contains(to)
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
            if self.prefers_packed(page, run, content.at, to) {
                self.unpack(page, run, to);
                continue;
            }
            let padding = run.len() < GRAIN
                && content.at.contains(Location::Host)
                && from_host(index.wrapping_sub(1))
                && from_host(index + 1);
            match content.at.source().filter(|_| content.written || padding) {
                None if content.written => unreachable!("{run:?} was not read from disk"),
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

    /// Makes a whole page valid at `to`, apart from the bytes that others are writing or that are
    /// only on disk.
    pub(super) fn fill(&mut self, page: Page, to: Location) {
        if self.is_in_heap(page) && !self.holds_data(self.page_span(page)) {
            return;
        }
        for (part, ()) in self.parts_without(self.page_bytes(page), |users| users.writing) {
            for part in self.parts_in_memory(part) {
                self.make_valid(page, part, to);
            }
        }
    }

    /// The parts of `span` that need no read from disk.
    fn parts_in_memory(&self, span: Span) -> SmallVec<[Span; 2]> {
        let (mut parts, mut end) = (SmallVec::<[Span; 2]>::new(), span.end);
        let runs = self.uses_disk().then(|| self.content.stored(span));
        for (run, content) in runs.into_iter().flatten() {
            if content.is_only_on_disk() {
                parts.push(Span { start: run.end, end });
                end = run.start;
            }
        }
        parts.push(Span { start: span.start, end });
        parts.reverse();
        parts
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
        let dirty = Content::only_at(device.into());
        self.copy_to_host(page, self.page_span(page), |content| *content == dirty);
    }

    /// Copies to the host the `wanted` runs of a part of a page, and short zeros between them.
    pub(super) fn copy_to_host(
        &mut self,
        page: Page,
        part: Span,
        wanted: impl Fn(&Content) -> bool,
    ) {
        let runs = self.content.cover(part);
        let source_of = |index: usize| {
            let content = runs.get(index).map(|(_, content)| *content);
            content.filter(&wanted).and_then(|content| content.at.source())
        };
        for (index, &(run, content)) in runs.iter().enumerate() {
            if wanted(&content) {
                self.make_valid(page, run, Location::Host);
            } else if run.len() < GRAIN
                && !content.written
                && let Some(from) = source_of(index.wrapping_sub(1))
                && source_of(index + 1) == Some(from)
                && content.at.contains(from)
                && self.users.stored(run).next().is_none()
            {
                self.copy(page, run, from, Location::Host);
                self.content.update(run, |content| content.at = content.at.with(Location::Host));
            }
        }
    }

    /// Records that the bytes, which are valid at `at`, may be written there.
    pub(super) fn mark_written(&mut self, span: Span, at: Location) {
        let only = Content::only_at(at);
        if self.content.stored(span).next() != Some((span, &only)) {
            self.content.set(span, only);
            self.drop_dead_copies(span);
            self.rank_all_again(span);
        }
    }

    /// Records that the bytes read as zero, and are valid nowhere.
    pub(super) fn erase(&mut self, span: Span) {
        self.content.clear(span);
        self.drop_dead_copies(span);
    }

    /// Records that a location no longer has the bytes.
    pub(super) fn mark_absent(&mut self, span: Span, at: Location) {
        if self.content.stored(span).any(|(_, content)| content.at.contains(at)) {
            self.content.update(span, |content| content.at = content.at.without(at));
            self.rank_all_again(span);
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
