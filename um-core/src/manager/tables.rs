//! Refusing an input whose bookkeeping `ulimit` has no room for.
//!
//! The tables of pages belong to the engine, the policies, the mover and the back end, and grow
//! where nothing can fail. So an input that could grow them much first finds out whether the process
//! can take that memory, and with it what ending leases and freeing buffers will need. Frames and
//! host pages take from the same room, so it looks again before each.

use crate::backend::Span;
use crate::engine::{Engine, HeapInput, Input};
use crate::{Advice, Location, Result, host};

/// The most that is added for each page of an input, its steps and mappings included.
const BYTES_A_NAMED_PAGE: u64 = 1024;
/// For each page in the tables: room for those to double, and for the steps that free it.
const BYTES_A_KNOWN_PAGE: u64 = 256;
/// For each device: what its policy's and its prefetcher's logs may grow by.
const LOG_BYTES: u64 = 4 << 20;
/// The tables may grow by this many pages between two checks.
const UNCHECKED_PAGES: u64 = 1024;

#[derive(Default)]
pub(super) struct Tables {
    /// How many pages the engine may know before the next check.
    allowed_pages: u64,
    /// Whether there was a limit at the last check.
    limited: bool,
    /// What the input that was admitted last may need.
    growth: u64,
}

impl Tables {
    pub fn admit(&mut self, engine: &Engine, input: &Input) -> Result<()> {
        let (settings, known) = (engine.settings(), engine.known_pages());
        let pages = |span: Span| span.len().div_ceil(settings.page_bytes);
        let named: u64 = spans(engine, input).map(pages).sum();
        self.allowed_pages = self.allowed_pages.min(known + UNCHECKED_PAGES);
        let is_due = known + named > self.allowed_pages;
        self.growth = 0;
        // What has been written can still be read, a piece at a time.
        if (is_due || self.limited)
            && named < UNCHECKED_PAGES
            && spans(engine, input).all(|span| engine.knows_all_of(span))
        {
            return Ok(());
        }
        self.growth = (named + UNCHECKED_PAGES) * BYTES_A_NAMED_PAGE
            + known * BYTES_A_KNOWN_PAGE
            + settings.budgets.len() as u64 * LOG_BYTES;
        if is_due {
            self.limited = host::is_limited();
            self.check_room()?;
            self.allowed_pages = known + UNCHECKED_PAGES;
        }
        Ok(())
    }

    /// Fails if there is no longer room for the input that was admitted last.
    pub fn check_room(&self) -> Result<()> {
        if !self.limited || self.growth == 0 {
            return Ok(());
        }
        host::check_room(self.growth, "the tables of pages (larger pages need less)")
    }

    /// Notes that something else has taken much of the room.
    pub fn check_again(&mut self) {
        self.allowed_pages = 0;
    }
}

/// The bytes whose pages an input may add to the tables.
fn spans(engine: &Engine, input: &Input) -> impl Iterator<Item = Span> {
    let (ranges, other) = match *input {
        Input::Open { ref ranges, .. } | Input::OpenRows { ref ranges, .. } => (&ranges[..], None),
        Input::Allocate(span) | Input::Heap(HeapInput::Allocate(span)) => (&[][..], Some(span)),
        Input::Prefetch(span, Location::Device(device))
        | Input::Advise(span, Advice::Pin(device), true) => {
            let fitting = span.len().min(engine.budget(device).unwrap_or(0));
            (&[][..], Some(Span { end: span.start + fitting, ..span }))
        }
        Input::Fault(fault) => {
            (&[][..], Some(Span { start: fault.address, end: fault.address + 1 }))
        }
        _ => (&[][..], None),
    };
    ranges.iter().map(|(span, _)| *span).chain(other)
}
