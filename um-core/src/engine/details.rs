//! What a policy is told of a page besides its requests: its origin, writes, and whether it is dirty.
//!
//! A slot remembers what its device's policy has heard, so that only changes are passed on.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pool::State;
use super::{Engine, Input};
use crate::backend::Span;
use crate::policy::{Origin, Page};
use crate::{Device, EventKind};

/// Gives the origin of a page, from its address over the page size.
pub type Origins = Arc<dyn Fn(u64) -> Origin + Send + Sync>;

#[derive(Default)]
pub(super) struct Buffers {
    /// The end of each buffer that has pages of its own, by its start.
    ends: BTreeMap<u64, u64>,
    instead: Option<Origins>,
}

impl Engine {
    /// Gives policies these origins, for a trace whose pages were laid out at made-up addresses.
    pub fn set_origins(&mut self, origins: Origins) {
        self.buffers.instead = Some(origins);
    }

    pub(super) fn begin_buffer(&mut self, span: Span) {
        self.buffers.ends.insert(span.start, span.end);
        for page in self.table.touched(self.numbers(span)) {
            self.pools.iter_mut().for_each(|pool| pool.edit(page, |slot| slot.located = false));
        }
    }

    pub(super) fn end_buffers(&mut self, span: Span) {
        while let Some((&start, _)) = self.buffers.ends.range(span.start..span.end).next() {
            self.buffers.ends.remove(&start);
        }
    }

    /// A page that lies in no buffer of its own counts from the start of its region.
    fn origin(&self, page: Page) -> Origin {
        let (number, span) = (self.table[page].number, self.page_span(page));
        if let Some(origins) = &self.buffers.instead {
            return origins(number);
        }
        let start = match self.buffers.ends.range(..span.end).next_back() {
            Some((&start, &end)) if end > span.start => start,
            _ => span.start - span.offset(),
        };
        Origin::new(start, number - (start >> self.page_shift))
    }

    /// Precedes the call that tells the policy of a request for the page, or of its arrival.
    pub(super) fn introduce(&mut self, page: Page, device: Device, requested: bool) {
        let slot = self.slot(page, device);
        if !slot.located {
            let (origin, pool) = (self.origin(page), &mut self.pools[device.0]);
            pool.edit(page, |slot| slot.located = true);
            pool.consult(|policy, _| policy.locate(page, origin));
        }
        if requested && slot.writes {
            self.pools[device.0].consult(|policy, _| policy.will_write(page));
        }
    }

    /// Tells the policies which resident pages the input has made dirty or clean.
    pub(super) fn report_dirty_pages(&mut self, input: &Input) {
        match *input {
            Input::Open { ref ranges, .. } | Input::OpenRows { ref ranges, .. } => {
                ranges.iter().for_each(|&(span, access)| self.report_dirty(span, access.writes()));
            }
            Input::Fault(fault) => {
                let byte = Span { start: fault.address, end: fault.address.saturating_add(1) };
                self.report_dirty(byte, fault.write);
            }
            Input::Advise(span, ..) | Input::Free { span, .. } | Input::Prefetch(span, _) => {
                self.report_dirty(span, true);
            }
            Input::Discard(span) | Input::Evict(span) => self.report_dirty(span, false),
            _ => {}
        }
        // One device's prefetcher may have copied a page that another had written.
        for at in 0..if self.pools.len() > 1 { self.events.len() } else { 0 } {
            let event = self.events[at];
            if matches!(event.kind, EventKind::CopyToHost | EventKind::CopyBetweenDevices) {
                self.report_dirty(Span { start: event.address, end: event.address + 1 }, false);
            }
        }
    }

    /// Unless they `may_be_dirtier`, pages that were clean need no look.
    pub(super) fn report_dirty(&mut self, span: Span, may_be_dirtier: bool) {
        for device in self.devices() {
            if !may_be_dirtier && self.pools[device.0].dirty == 0 {
                continue;
            }
            for page in self.table.touched(self.numbers(span)) {
                let slot = self.slot(page, device);
                if slot.state == State::Paged
                    && (may_be_dirtier || slot.dirty)
                    && self.is_dirty(self.page_span(page), device) != slot.dirty
                {
                    let pool = &mut self.pools[device.0];
                    pool.edit(page, |slot| slot.dirty = !slot.dirty);
                    pool.consult(|policy, _| policy.mark_dirty(page, !slot.dirty));
                }
            }
        }
    }
}
