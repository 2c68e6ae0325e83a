//! A trace as inputs of the engine, and what those inputs do to pages whatever the policy.
//!
//! Belady's future, the driver model and the maps all need to know which pages an input uses
//! without asking an engine. They learn it here, so that they agree.

use std::ops::Range;

use rustc_hash::FxHashMap;
use um_core::backend::{RegionId, Span};
use um_core::engine::{HeapInput, Input, Origins, RegionKind};
use um_core::record::Record;
use um_core::{Advice, Device, Location, Result};

use crate::program::Program;

/// A trace that can be played from its start any number of times.
pub(crate) trait Script {
    /// What is known of the whole program that it is of, if it is.
    fn program(&self) -> Option<&Program> {
        None
    }

    fn each_record(&self, visit: &mut dyn FnMut(&Record) -> Result<()>) -> Result<()>;

    /// Where its pages lay, if the inputs have them elsewhere.
    fn origins(&self) -> Option<Origins> {
        None
    }
}

/// What happens to a range of pages, numbered by their address over the page size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// They come into being, `blank` or holding data.
    Reserve { blank: bool },
    /// A program's block takes them. They count as its pages, used or not.
    Allocate,
    /// A device requests them.
    Request(Device),
    /// The program brings them to a device ahead of any request.
    Fetch,
    /// The host uses them.
    Host,
    /// The program sends them to the host.
    Leave,
    /// A device becomes, or ceases to be, their preferred location.
    Prefer(bool),
    /// Their content ends.
    End,
}

/// Follows the regions of a script, to pass over the ranges that the engine will refuse.
pub(crate) struct Effects {
    shift: u32,
    regions: FxHashMap<RegionId, (Span, RegionKind)>,
}

impl Effects {
    pub fn new(page_bytes: u64) -> Self {
        Self { shift: page_bytes.ilog2(), regions: FxHashMap::default() }
    }

    /// The effects of the next input, none of them on an empty range.
    pub fn of(&mut self, input: &Input) -> Vec<(Effect, Range<u64>)> {
        let used = |at| match at {
            Location::Host => Effect::Host,
            Location::Device(device) => Effect::Request(device),
        };
        let effects = match *input {
            Input::Reserve { region, bytes, kind } if bytes <= RegionId::MAX_BYTES => {
                let span = self.regions.entry(region).or_insert((region.span(0, bytes), kind)).0;
                let blank = !matches!(kind, RegionKind::File | RegionKind::Adopted);
                vec![(Effect::Reserve { blank }, span)]
            }
            Input::Unreserve(region) => {
                let ended = self.regions.remove(&region).filter(|(span, _)| !span.is_empty());
                return ended
                    .map(|(span, _)| (Effect::End, self.touched(span)))
                    .into_iter()
                    .collect();
            }
            Input::Open { at, ref ranges, .. } | Input::OpenRows { at, ref ranges, .. } => {
                ranges.iter().map(|&(span, _)| (used(at), span)).collect()
            }
            Input::Heap(HeapInput::Launch { ref uses, .. }) => {
                uses.iter().map(|&(span, _)| (Effect::Request(Device(0)), span)).collect()
            }
            Input::Fault(fault) => {
                let byte = Span { start: fault.address, end: fault.address.saturating_add(1) };
                vec![(used(fault.by), byte)]
            }
            Input::Allocate(span) => match self.regions.get(&span.region()) {
                Some((_, RegionKind::AlwaysMapped(_))) => vec![(Effect::Fetch, span)],
                _ => Vec::new(),
            },
            Input::Prefetch(span, Location::Device(_))
            | Input::Heap(HeapInput::Pin(span))
            | Input::Advise(span, Advice::Pin(_), true) => vec![(Effect::Fetch, span)],
            Input::Heap(HeapInput::Allocate(span)) => vec![(Effect::Allocate, span)],
            Input::Prefetch(span, Location::Host) | Input::Evict(span) => {
                vec![(Effect::Leave, span)]
            }
            Input::Advise(span, Advice::PreferredLocation(Location::Device(_)), set) => {
                vec![(Effect::Prefer(set), span)]
            }
            Input::Discard(span)
            | Input::Free { span, .. }
            | Input::Heap(HeapInput::Free(span)) => vec![(Effect::End, span)],
            _ => Vec::new(),
        };
        let exists = |span: &Span| {
            !span.is_empty()
                && self.regions.get(&span.region()).is_some_and(|(all, _)| span.end <= all.end)
        };
        let pages = |(effect, span): (Effect, Span)| match effect {
            // A page that is partly freed lives on.
            Effect::End => (effect, span.start.div_ceil(1 << self.shift)..span.end >> self.shift),
            _ => (effect, self.touched(span)),
        };
        let effects = effects.into_iter().filter(|(_, span)| exists(span)).map(pages);
        effects.filter(|(_, pages)| !pages.is_empty()).collect()
    }

    fn touched(&self, span: Span) -> Range<u64> {
        span.start >> self.shift..((span.end - 1) >> self.shift) + 1
    }
}
