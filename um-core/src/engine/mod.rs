//! The paging engine: a state machine without threads, clock or I/O.
//!
//! Give it an [`Input`] with [`Engine::apply`], then collect the [`Step`]s and run them in order.
//! Equal settings, inputs and answers of the [`Supply`] give equal steps. Like
//! [`backend`](crate::backend), this interface joins the um crates and may change in any release.
//!
//! Invariants:
//! - Every byte either reads as zero or is valid in at least one place. Validity goes by byte
//!   range, so the host and a kernel can use parts of one page at once.
//! - A device is a valid location only where the page has a frame there.
//! - A device never has more frames than its budget allows, nor the host more pages than its limit.
//! - An input that fails may have moved pages, but has changed no byte and opened nothing.

mod access;
mod commands;
mod content;
mod details;
mod fault;
mod heap;
mod heat;
mod hints;
mod host;
mod input;
mod late;
mod lease;
mod lookahead;
mod outbox;
mod packing;
mod place;
mod placement;
mod pool;
mod ring;
mod spares;
mod table;

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use details::Origins;
pub use heap::HeapInput;
pub(crate) use host::over_limit;
pub use input::{Input, Ranges, RegionKind, Settings, Supply, Unlimited};
pub use late::{Due, Subject};

use self::access::{Opened, Users};
use self::content::Content;
use self::details::Buffers;
use self::heap::Heap;
use self::hints::Hints;
use self::host::HostPool;
use self::late::Late;
use self::outbox::Outbox;
use self::packing::Packing;
use self::pool::{Pool, State};
use self::table::Table;
use crate::backend::{MAX_DEVICES, RegionId, Span, Step};
use crate::policy::{Page, Policy, Setting};
use crate::prefetch::Prefetcher;
use crate::span_map::SpanMap;
use crate::{Device, Error, ErrorKind, Event, EventKind, Location, Residence, Result, Stats};

/// The largest page size.
pub const MAX_PAGE_BYTES: u64 = 1 << 32;

#[derive(Clone, Copy)]
struct Region {
    span: Span,
    kind: RegionKind,
}

/// Decides where every page is. See the [module](self).
pub struct Engine {
    settings: Settings,
    page_shift: u32,
    regions: FxHashMap<RegionId, Region>,
    /// Regions that hold data in pages which the table has never seen.
    homes: usize,
    buffers: Buffers,
    table: Table,
    pools: Vec<Pool>,
    content: SpanMap<Content>,
    hints: SpanMap<Hints>,
    users: SpanMap<Users>,
    opened: FxHashMap<u64, Opened>,
    /// The pages of the last few faults, which one instruction may need all at once.
    last_faults: SmallVec<[Page; fault::SPARED]>,
    heap: Heap,
    host: HostPool,
    late: Late,
    packing: Packing,
    next_frame: u32,
    outbox: Outbox,
    events: Vec<Event>,
    stats: Stats,
}

impl Engine {
    /// Makes an engine. `advisers` is called once for each device.
    pub fn new(
        settings: Settings,
        mut advisers: impl FnMut() -> Result<(Box<dyn Policy>, Box<dyn Prefetcher>)>,
    ) -> Result<Self> {
        let page_bytes = settings.page_bytes;
        if !page_bytes.is_power_of_two() || page_bytes > MAX_PAGE_BYTES {
            return Err(Error::invalid(format!(
                "the page size must be a power of two up to 4 GiB, not {page_bytes} bytes"
            )));
        }
        if !(1..=MAX_DEVICES).contains(&settings.budgets.len()) {
            return Err(Error::invalid(format!("a manager has 1 to {MAX_DEVICES} devices")));
        }
        if settings.pack && (settings.budgets.len() > 1 || settings.coherent) {
            return Err(Error::invalid(
                "packing takes one device, and memory that is not coherent",
            ));
        }
        let mut pools = Vec::new();
        for &budget in &settings.budgets {
            let capacity = frames_in(budget, page_bytes)?;
            let setting = Setting { capacity, depth: settings.depth, seed: settings.seed };
            let (policy, prefetcher) = advisers()?;
            pools.push(Pool::new(setting, page_bytes, policy, prefetcher));
        }
        Ok(Self {
            page_shift: page_bytes.ilog2(),
            settings,
            regions: FxHashMap::default(),
            homes: 0,
            buffers: Buffers::default(),
            table: Table::default(),
            pools,
            content: SpanMap::default(),
            hints: SpanMap::default(),
            users: SpanMap::default(),
            opened: FxHashMap::default(),
            last_faults: SmallVec::new(),
            heap: Heap::default(),
            host: HostPool::default(),
            late: Late::default(),
            packing: Packing::new(page_bytes),
            next_frame: 0,
            outbox: Outbox::default(),
            events: Vec::new(),
            stats: Stats::default(),
        })
    }

    /// Takes one input, which need not be trusted. Returns how many steps, counted from the
    /// engine's first, must have run for it to have taken effect; later ones only prefetch. There
    /// may be steps to run after an error too.
    pub fn apply(&mut self, input: &Input, supply: &mut dyn Supply) -> Result<u64> {
        self.outbox.seal();
        self.events.clear();
        self.begin_input();
        let ready_at = match *input {
            Input::Reserve { region, bytes, kind } => self.reserve(region, bytes, kind),
            Input::Unreserve(region) => self.unreserve(region),
            Input::Open { ticket, at, ref ranges } => self.open(ticket, at, ranges, None, supply),
            Input::OpenRows { ticket, at, ref ranges, ref asked } => {
                self.open(ticket, at, ranges, Some(asked), supply)
            }
            Input::Close(ticket) => self.close(ticket),
            Input::Fault(fault) => self.fault(fault, supply),
            Input::Allocate(span) => self.allocate(span, supply),
            Input::Prefetch(span, to) => self.prefetch(span, to, supply),
            Input::Evict(span) => self.evict_span(span, supply),
            Input::Discard(span) => self.discard(span),
            Input::Free { span, vacant } => self.free(span, vacant),
            Input::Advise(span, advice, set) => self.advise(span, advice, set, supply),
            Input::SetBudget(device, bytes) => self.set_budget(device, bytes, supply),
            Input::Invalidate(span, device) => self.invalidate(span, device),
            Input::Heap(ref input) => self.apply_to_heap(input, supply),
            Input::LimitHost { .. } if !supply.has_host_limit() => Ok(0),
            Input::LimitHost { bytes, spill } => self.limit_host(bytes, spill),
            Input::BorrowHost(bytes) => self.borrow_host(bytes, supply),
            Input::RepayHost(bytes) => self.repay_host(bytes),
            Input::Outcome { ticket, value } => self.take_outcome(ticket, value),
            Input::Packed { ticket, bytes, .. } => self.learn_size(ticket, bytes),
            Input::RetryWrites => self.retry_writes(),
            Input::Flush(span) => self.flush(span, supply),
        };
        self.end_input(input, &ready_at);
        if self.settings.pack {
            self.finish_packing(input, supply);
        }
        self.report_dirty_pages(input);
        self.pools.iter_mut().for_each(Pool::reconfigure);
        ready_at
    }

    /// Takes the steps issued since the last call.
    pub fn steps(&mut self) -> impl ExactSizeIterator<Item = Step> {
        self.outbox.drain()
    }

    /// The events of the last input.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        let resident: usize = self.pools.iter().map(|pool| pool.resident).sum();
        let [bytes_saved_on_device, bytes_saved_on_host] = self.room_saved();
        Stats {
            bytes_saved_on_device,
            bytes_saved_on_host,
            resident_bytes: (resident as u64) << self.page_shift,
            policy_errors: self.pools.iter().map(|pool| pool.errors).sum(),
            ..self.stats
        }
    }

    /// The budget in effect: whole pages, and less than was asked if the device ran out.
    pub fn budget(&self, device: Device) -> Result<u64> {
        Ok((self.pool(device)?.capacity as u64) << self.page_shift)
    }

    /// Where each page of a range is.
    pub fn residency(&self, span: Span, device: Device) -> Result<Vec<Residence>> {
        let pool = self.pool(device)?;
        let residence = |part: Span| {
            let page = self.table.find(part.start >> self.page_shift);
            match page.map_or(State::Absent, |page| pool.slot(page).state) {
                State::Absent if self.holds_data(part) => Residence::Elsewhere,
                State::Absent => Residence::Untouched,
                State::InPlace | State::Staged => Residence::InPlace,
                _ => Residence::Resident,
            }
        };
        let count = (span.len() >> self.page_shift) as usize + 2;
        let mut pages = crate::host::vec_for(count, "the residency of each page")?;
        pages.extend(span.split(self.settings.page_bytes).map(residence));
        Ok(pages)
    }

    /// The address, over the page size, of a page that a policy was given and has not been told
    /// to forget. Belady's policy needs it to match pages with a recording.
    pub fn page_number(&self, page: Page) -> u64 {
        self.table[page].number
    }

    /// The size of the frames, over all devices, of the pages that a range touches.
    pub fn resident_bytes(&self, span: Span) -> u64 {
        let frames = |page| self.pools.iter().filter(move |p| p.slot(page).state.is_resident());
        let count = self.table.touched(self.numbers(span)).flat_map(frames).count();
        (count as u64) << self.page_shift
    }

    /// How many pages have an entry in its tables.
    pub(crate) fn known_pages(&self) -> u64 {
        self.table.len() as u64
    }

    /// Whether each page that a range touches has one.
    pub(crate) fn knows_all_of(&self, span: Span) -> bool {
        self.numbers(span).all(|number| self.table.find(number).is_some())
    }

    fn pool(&self, device: Device) -> Result<&Pool> {
        self.pools.get(device.0).ok_or_else(|| {
            Error::invalid(format!("there is no {device}; the manager has {}", self.pools.len()))
        })
    }

    fn check_location(&self, location: Location) -> Result<()> {
        match location {
            Location::Host => Ok(()),
            Location::Device(device) => self.pool(device).map(drop),
        }
    }

    fn devices(&self) -> impl Iterator<Item = Device> + use<> {
        (0..self.pools.len()).map(Device)
    }

    /// The kind of the region that holds all of `span`. The heap's takes only inputs of its own.
    fn check_span(&self, span: Span) -> Result<RegionKind> {
        match self.regions.get(&span.region()) {
            Some(region)
                if span.start <= span.end
                    && span.end <= region.span.end
                    && !self.heap.is_region(span.region()) =>
            {
                Ok(region.kind)
            }
            _ => Err(Error::new(
                ErrorKind::OutOfBounds,
                format!("bytes {:#x}..{:#x} are in no buffer", span.start, span.end),
            )),
        }
    }

    /// The numbers of the pages that a span touches.
    fn numbers(&self, span: Span) -> Range<u64> {
        let first = span.start >> self.page_shift;
        first..if span.is_empty() { first } else { ((span.end - 1) >> self.page_shift) + 1 }
    }

    fn touched(&self, span: Span) -> Vec<Page> {
        self.table.touched(self.numbers(span)).collect()
    }

    fn span_of_number(&self, number: u64) -> Span {
        Span { start: number << self.page_shift, end: (number + 1) << self.page_shift }
    }

    /// The whole page, even if its region ends sooner.
    fn page_span(&self, page: Page) -> Span {
        self.span_of_number(self.table[page].number)
    }

    fn region_of(&self, page: Page) -> Region {
        self.regions[&self.page_span(page).region()]
    }

    /// The bytes of the page that lie in its region.
    fn page_bytes(&self, page: Page) -> Span {
        self.page_span(page).clip(self.region_of(page).span)
    }

    fn ready_at(&self, span: Span) -> u64 {
        let pages = self.table.touched(self.numbers(span));
        pages.map(|page| self.table[page].ready_at).max().unwrap_or(0)
    }

    fn issue(&mut self, page: Page, step: Step) {
        self.table[page].ready_at = self.outbox.push(step);
        self.rank_again(page);
    }

    fn note(&mut self, kind: EventKind, device: Device, span: Span) {
        self.stats.count(kind, span.len());
        self.events.push(Event { kind, device, address: span.start, bytes: span.len() });
    }
}

fn frames_in(budget: u64, page_bytes: u64) -> Result<usize> {
    match budget / page_bytes {
        0 => Err(Error::invalid(format!(
            "a budget of {budget} bytes holds no page of {page_bytes} bytes"
        ))),
        frames => Ok(frames.min(u32::MAX.into()) as usize),
    }
}
