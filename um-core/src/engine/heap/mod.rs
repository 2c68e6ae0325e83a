//! The heap of an unchanged program: thousands of allocations, launches and frees a step.
//!
//! Its pages live in the same table, frames and map of content as any others. What differs:
//! - Until its pages first exceed the budget they all keep their frames, and launches are ignored.
//! - Nothing is ever zeroed. Validity goes by whole pages, so a write keeps its neighbours' bytes too,
//!   and a page that no launch has written is not copied.
//! - A page that is freed keeps its frame and its history, and is the first to lose that frame.
//! - A resident page has all of its data in its frame, so a launch of such pages issues no step.
//! - The engine counts its host pages, and admits only blocks that it can always find room for.

mod blocks;
mod claims;
mod forecast;
mod host;
mod input;
mod launch;
mod queues;
mod schedule;
mod victims;

use std::collections::BTreeMap;

pub use self::input::HeapInput;

use self::claims::Claims;
use self::forecast::{Forecast, History};
use self::queues::Queues;
use super::pool::State;
use super::{Engine, RegionKind, Supply};
use crate::backend::{RegionId, Span};
use crate::policy::Page;
use crate::{Access, Device, Error, Result};

/// The device that a heap is on.
const DEVICE: Device = Device(0);

struct Block {
    end: u64,
    pinned: bool,
    history: History,
}

/// How many blocks have bytes in a page.
#[derive(Clone, Copy, Default)]
struct Tenants {
    live: u32,
    pinned: u32,
}

/// The part of one block that a launch uses.
#[derive(Clone, Copy)]
struct Argument {
    span: Span,
    access: Access,
    /// How many pages it touches.
    pages: usize,
}

#[derive(Default)]
pub(super) struct Heap {
    /// Empty while there is no heap.
    span: Span,
    planned: bool,
    paging: bool,
    /// By their first byte.
    blocks: BTreeMap<u64, Block>,
    tenants: Vec<Tenants>,
    /// Every page that has had a block.
    pages: Vec<Page>,
    live_pages: usize,
    pinned_pages: usize,
    host_pages: usize,
    host_limit: u64,
    /// Whether a launch is open, with these arguments and, argument by argument, these pages.
    open: bool,
    arguments: Vec<Argument>,
    named: Vec<Page>,
    forecast: Forecast,
    queues: Queues,
    claims: Claims,
}

impl Heap {
    pub fn holds(&self, address: u64) -> bool {
        (self.span.start..self.span.end).contains(&address)
    }

    pub fn exists(&self) -> bool {
        !self.span.is_empty()
    }

    pub fn is_region(&self, region: RegionId) -> bool {
        !self.span.is_empty() && self.span.region() == region
    }

    fn tenants(&self, page: Page) -> Tenants {
        self.tenants.get(page.index()).copied().unwrap_or_default()
    }

    /// The state that one of its pages has whenever it is resident.
    pub fn standing(&self, page: Page) -> State {
        if !self.paging || self.tenants(page).pinned > 0 {
            State::Fixed
        } else if self.planned {
            State::Planned
        } else {
            State::Paged
        }
    }
}

impl Engine {
    pub(super) fn apply_to_heap(
        &mut self,
        input: &HeapInput,
        supply: &mut dyn Supply,
    ) -> Result<u64> {
        match *input {
            HeapInput::Begin { region, host_limit, planned } => {
                self.begin_heap(region, host_limit, planned)
            }
            HeapInput::Allocate(span) => self.allocate_block(span, supply),
            HeapInput::Free(span) => self.free_block(span),
            HeapInput::Pin(span) => self.pin_block(span, supply),
            HeapInput::Launch { key, ref uses } => self.launch(key, uses, supply),
            HeapInput::End => self.end_launch(supply),
            HeapInput::KernelTime { .. } => Ok(0),
        }
    }

    /// Whether the heap's pages have ever exceeded the budget.
    pub fn is_paging(&self) -> bool {
        self.heap.paging
    }

    /// After how many launches the heap's program repeats itself, as far as is known now.
    pub fn launch_period(&self) -> Option<u64> {
        self.heap.forecast.period()
    }

    pub(super) fn is_in_heap(&self, page: Page) -> bool {
        self.heap.holds(self.page_span(page).start)
    }

    fn whole_pages(&self, span: Span) -> Span {
        let numbers = self.numbers(span);
        let (start, end) = (numbers.start << self.page_shift, numbers.end << self.page_shift);
        Span { start, end }.clip(self.heap.span)
    }

    fn begin_heap(&mut self, region: RegionId, host_limit: u64, planned: bool) -> Result<u64> {
        if !self.heap.span.is_empty() {
            return Err(Error::invalid("a manager can have only one program's heap"));
        }
        let usable = |span: Span| self.table.touched(self.numbers(span)).next().is_none();
        match self.regions.get(&region) {
            Some(region) if region.kind == RegionKind::SmallBuffers && usable(region.span) => {
                self.heap = Heap { span: region.span, host_limit, planned, ..Heap::default() };
                Ok(0)
            }
            _ => Err(Error::invalid(format!("region {} cannot be a heap", region.0))),
        }
    }

    /// Makes the heap's region an ordinary one again, for it to be freed.
    pub(super) fn end_heap(&mut self) {
        if self.heap.open {
            self.unpin_named();
        }
        self.heap = Heap::default();
    }
}
