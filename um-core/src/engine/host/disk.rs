//! Moving pages between the host and the disk: the spill file, and buffers' writable files.
//!
//! A page keeps its host page until its write is known to have succeeded, and nothing uses what was
//! read until that is known to be right. So no step depends on the disk, and a failure loses nothing.

use rustc_hash::FxHashSet;

use crate::backend::{DiskStep, Span, Step, Transfer};
use crate::engine::content::Content;
use crate::engine::late::Awaited;
use crate::engine::place::{Place, Places};
use crate::engine::{Engine, RegionKind};
use crate::policy::Page;

/// About this much is under way in each direction, which keeps a disk busy.
const WINDOW_BYTES: u64 = 64 << 20;
const WINDOW_PAGES: std::ops::RangeInclusive<usize> = 8..=64;

#[derive(Default)]
pub(super) struct Disk {
    pub spills: bool,
    files: usize,
    /// The pages that have a place in the spill file.
    pub spilled: FxHashSet<Page>,
    /// Those whose last write failed. They are not tried again until an input asks for that.
    pub unwritable: FxHashSet<Page>,
    /// Those whose last read failed, until an input has reported that.
    pub unreadable: FxHashSet<Page>,
    /// How many writes are under way.
    pub writes: usize,
    /// How many pages the last lease had.
    pub lease_pages: usize,
}

/// Joins neighbours.
fn joined(runs: impl Iterator<Item = Span>) -> Vec<Span> {
    let mut parts = Vec::<Span>::new();
    for run in runs {
        match parts.last_mut() {
            Some(last) if last.end == run.start => last.end = run.end,
            _ => parts.push(run),
        }
    }
    parts
}

impl Engine {
    pub(super) fn has_disk(&self) -> bool {
        self.host.disk.spills || self.host.disk.files > 0
    }

    /// Whether some page may have bytes on disk.
    pub(in crate::engine) fn uses_disk(&self) -> bool {
        self.host.disk.files > 0 || !self.host.disk.spilled.is_empty()
    }

    pub(super) fn is_in_file(&self, page: Page) -> bool {
        matches!(self.region_of(page).kind, RegionKind::WritableFile { .. })
    }

    pub(super) fn can_write(&self, page: Page) -> bool {
        (self.host.disk.spills || self.is_in_file(page))
            && !self.host.disk.unwritable.contains(&page)
    }

    /// Whether there are pages whose last write failed.
    pub fn has_failed_writes(&self) -> bool {
        !self.host.disk.unwritable.is_empty()
    }

    /// How many pages are written behind, kept ready, and read ahead.
    pub(super) fn disk_window(&self) -> usize {
        let pages = (WINDOW_BYTES >> self.page_shift) as usize;
        let pages = pages.clamp(*WINDOW_PAGES.start(), *WINDOW_PAGES.end());
        pages.max(self.host.disk.lease_pages).min(self.host_capacity() / 6).max(1)
    }

    /// With no limit, as in a replay under other settings, the file's pages count as on the host.
    pub(in crate::engine) fn begin_file(&mut self, span: Span, blank: bool) {
        self.host.disk.files += 1;
        let home = if self.host.limit.is_some() { Place::Disk } else { Place::Host };
        self.content.set(span, Content { at: Places::only(home), written: !blank });
    }

    pub(in crate::engine) fn end_file(&mut self) {
        self.host.disk.files -= 1;
    }

    /// Whether some of the bytes must be read before they can be used.
    pub(super) fn is_partly_on_disk(&self, span: Span) -> bool {
        let overwritten =
            |run: Span| self.host.overwritten.iter().any(|(all, _)| all.clip(run) == run);
        self.uses_disk()
            && self
                .content
                .stored(span)
                .any(|(run, content)| content.is_only_on_disk() && !overwritten(run))
    }

    pub(super) fn parts_of(&self, page: Page, wanted: impl Fn(Content) -> bool) -> Vec<Span> {
        let runs = self.content.cover(self.page_bytes(page)).into_iter();
        joined(runs.filter(|(_, content)| wanted(*content)).map(|(run, _)| run))
    }

    pub(super) fn start(
        &mut self,
        awaited: Awaited,
        parts: Vec<Span>,
        step: fn(Transfer) -> DiskStep,
    ) {
        let (Awaited::Read(page) | Awaited::Write(page)) = awaited else { return };
        let ticket = self.late.expect(awaited);
        self.host.transfers.insert(page, ticket);
        self.issue(page, Step::Disk(step(Transfer { page: self.page_span(page), parts })));
    }

    /// Stops waiting for the read or write of a page whose data has ended.
    pub(super) fn abandon_transfer(&mut self, page: Page) {
        if let Some(ticket) = self.host.transfers.remove(&page) {
            self.host.disk.writes -=
                usize::from(self.late.take(ticket) == Some(Awaited::Write(page)));
        }
    }

    /// Frees the place in the spill file of a page that has no data.
    pub(in crate::engine) fn drop_from_disk(&mut self, page: Page) {
        if self.has_disk() {
            self.host.disk.unwritable.remove(&page);
            self.host.disk.unreadable.remove(&page);
            if self.host.disk.spilled.remove(&page) {
                self.issue(page, Step::Disk(DiskStep::Free(self.page_span(page))));
            }
        }
    }
}
