//! A region's managed allocations, and what we have told the driver about each of its pages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cudarc::driver::sys::CUmemAttach_flags;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use um_core::backend::{Locations, Span};
use um_core::{Device, Error, ErrorKind, Result, format_size};

use super::calls::Extent;
use crate::context::Context;
use crate::driver::cu;
use crate::home::OuterHome;

/// One managed allocation.
pub(super) struct Window {
    base: u64,
    context: Arc<Context>,
}

impl Window {
    pub fn new(context: &Arc<Context>, bytes: u64, concurrent: bool) -> Result<Self> {
        let _current = context.enter()?;
        let (mut base, global) = (0, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32);
        // SAFETY: the pointer is to a local.
        match unsafe { cu!(cuMemAllocManaged(&mut base, bytes as usize, global)) } {
            Ok(()) => Ok(Self { base, context: context.clone() }),
            Err(full) if full.kind() == ErrorKind::OutOfDeviceMemory => {
                let (kind, why) = match concurrent {
                    true => (ErrorKind::OutOfHostMemory, "the host cannot back it"),
                    false => (full.kind(), "on this platform it must all fit on the card"),
                };
                let size = format_size(bytes);
                let message = format!("cannot allocate {size} of managed memory: {why}");
                Err(Error::with_source(kind, message, full))
            }
            Err(error) => Err(error),
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and its region's steps and kernels have ended.
        let free =
            || self.context.enter().and_then(|_current| unsafe { cu!(cuMemFree_v2(self.base)) });
        if let Err(error) = free().or_else(|_| free()) {
            tracing::warn!(%error, "managed memory is leaked");
        }
    }
}

/// What we have told the driver about one page.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Told {
    /// The devices that it was sent to and has not been called back from; and the host, if it was
    /// sent there to be used in place.
    pub sent: Locations,
    /// The devices that use it in place, which have accessed-by advice for that.
    pub in_place: Locations,
    /// The devices that the user gave accessed-by advice for.
    pub accessed_by: Locations,
    /// Whether the user gave read-mostly advice for any of it.
    pub read_mostly: bool,
    /// Whether we have taken that advice back for now.
    pub single: bool,
}

impl Told {
    /// Whether a prefetch would leave its present copies where they are.
    pub fn duplicates(self) -> bool {
        self.read_mostly && !self.single
    }
}

#[derive(Default)]
pub(super) struct Notes {
    /// By page number. A page that is not here has the default.
    pages: FxHashMap<u64, Told>,
    /// The first byte of each range that has had advice.
    pub advised: BTreeSet<u64>,
    /// The start and end of each range that the user has advised as read-mostly.
    read_mostly: BTreeMap<u64, u64>,
}

impl Notes {
    /// The parts of `span` that the user has advised as read-mostly.
    pub fn read_mostly(&self, span: Span) -> Vec<Span> {
        let before =
            self.read_mostly.range(..span.end).rev().map(|(&start, &end)| Span { start, end });
        let mut parts: Vec<_> = before.take_while(|part| part.end > span.start).collect();
        parts.reverse();
        merged(parts.into_iter().map(|part| part.clip(span)))
    }

    pub fn set_read_mostly(&mut self, span: Span, page_bytes: u64, set: bool) {
        while let Some((&start, &end)) =
            self.read_mostly.range(..span.end).next_back().filter(|(_, end)| **end > span.start)
        {
            self.read_mostly.remove(&start);
            let rest = [(start, span.start), (span.end, end)];
            self.read_mostly.extend(rest.into_iter().filter(|(start, end)| start < end));
        }
        self.read_mostly.extend(set.then_some((span.start, span.end)));
        for start in span.split(page_bytes).map(|part| part.start / page_bytes * page_bytes) {
            let page = Span { start, end: start + page_bytes };
            let any = !self.read_mostly(page).is_empty();
            self.edit(page, page_bytes, |told| {
                (told.read_mostly, told.single) = (any, any && told.single)
            });
        }
    }

    /// Changes the note of each page that `span` touches.
    pub fn edit(&mut self, span: Span, page_bytes: u64, mut change: impl FnMut(&mut Told)) {
        for number in span.split(page_bytes).map(|part| part.start / page_bytes) {
            let mut told = self.pages.remove(&number).unwrap_or_default();
            change(&mut told);
            if told != Told::default() {
                self.pages.insert(number, told);
            }
        }
    }

    /// The parts of `span` whose pages are `wanted`, adjacent ones merged.
    pub fn runs(&self, span: Span, page_bytes: u64, wanted: impl Fn(Told) -> bool) -> Vec<Span> {
        let told = |part: &Span| self.pages.get(&(part.start / page_bytes)).copied();
        merged(span.split(page_bytes).filter(|part| wanted(told(part).unwrap_or_default())))
    }
}

pub(super) fn merged(parts: impl Iterator<Item = Span>) -> Vec<Span> {
    let mut runs = Vec::<Span>::new();
    for part in parts {
        match runs.last_mut() {
            Some(last) if last.end == part.start => last.end = part.end,
            _ => runs.push(part),
        }
    }
    runs
}

pub(super) struct Region {
    pub bytes: u64,
    /// One for all devices, or with a `home` one for each.
    windows: Vec<Window>,
    pub home: Option<OuterHome>,
    /// Never held while waiting for the device.
    pub notes: Mutex<Notes>,
    /// Without concurrent access: its open views. It is attached to the host while there are any.
    pub views: Mutex<usize>,
}

impl Region {
    pub fn new(bytes: u64, windows: Vec<Window>, home: Option<OuterHome>) -> Self {
        Self { bytes, windows, home, notes: Mutex::default(), views: Mutex::default() }
    }

    pub fn address(&self, device: Device, span: Span) -> u64 {
        self.windows[if self.home.is_some() { device.0 } else { 0 }].base + span.offset()
    }

    pub fn extent(&self, device: Device, span: Span) -> Extent {
        (self.address(device, span), span.len())
    }
}
