//! Encoding a recording.

use std::io::{self, Write};

use super::{Header, MAGIC, Refusal, VERSION, tag};
use crate::backend::Span;
use crate::engine::{HeapInput, Input, RegionKind};
use crate::{Access, Advice, ErrorKind, Location};

/// Records are passed on in blocks of about this size, which is also the most that a crash loses.
const BLOCK_BYTES: usize = 4096;

/// Writes a recording. Without [`finish`](Self::finish) it reads as cut short.
pub struct Writer<W> {
    out: W,
    block: Vec<u8>,
    last_start: u64,
    last_ticket: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(out: W, header: &Header) -> io::Result<Self> {
        let mut writer = Self { out, block: MAGIC.to_vec(), last_start: 0, last_ticket: 0 };
        let settings = &header.settings;
        let abilities = u64::from(settings.in_place)
            | u64::from(settings.peer_copies) << 1
            | u64::from(settings.coherent) << 2
            | u64::from(settings.pack) << 3
            | u64::from(settings.files_stay) << 4;
        let devices = settings.budgets.len() as u64;
        let depth = settings.depth as u64;
        writer.numbers(&[VERSION, settings.page_bytes, depth, settings.seed, abilities, devices]);
        writer.numbers(&settings.budgets);
        for name in [&header.backend, &header.policy, &header.prefetch] {
            writer.numbers(&[name.len() as u64]);
            writer.block.extend(name.as_bytes());
        }
        writer.flush()?;
        Ok(writer)
    }

    /// Adds an input and the refusals that it met.
    pub fn record(&mut self, input: &Input, refusals: &[Refusal]) -> io::Result<()> {
        for refusal in refusals {
            let cause = match refusal.kind {
                ErrorKind::OutOfDeviceMemory => 0,
                ErrorKind::OutOfHostMemory => 1,
                _ => 2,
            };
            self.numbers(&[tag::REFUSAL, refusal.request, cause]);
        }
        self.input(input);
        if self.block.len() >= BLOCK_BYTES { self.flush() } else { Ok(()) }
    }

    /// Passes on the records so far.
    pub fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.block)?;
        self.block.clear();
        self.out.flush()
    }

    /// Marks the recording as whole.
    pub fn finish(mut self) -> io::Result<W> {
        self.numbers(&[tag::END]);
        self.flush()?;
        Ok(self.out)
    }

    fn input(&mut self, input: &Input) {
        match *input {
            Input::Reserve { region, bytes, kind } => {
                let (tag, kind) = match kind {
                    RegionKind::Paged => (tag::RESERVE, 0),
                    RegionKind::SmallBuffers => (tag::RESERVE, 1),
                    RegionKind::File => (tag::RESERVE, 2),
                    RegionKind::Adopted => (tag::RESERVE, 3),
                    RegionKind::AlwaysMapped(device) => {
                        (tag::RESERVE, (device.0 as u64).saturating_add(4))
                    }
                    RegionKind::WritableFile { blank } => (tag::RESERVE_FILE, blank.into()),
                };
                self.numbers(&[tag, region.0.into(), bytes, kind]);
            }
            Input::Unreserve(region) => self.numbers(&[tag::UNRESERVE, region.0.into()]),
            Input::Open { ticket, at, ref ranges } => {
                let ticket = difference(&mut self.last_ticket, ticket);
                self.numbers(&[tag::OPEN, ticket, location(at)]);
                self.ranges(ranges);
            }
            Input::OpenRows { ticket, at, ref ranges, ref asked } => {
                let ticket = difference(&mut self.last_ticket, ticket);
                self.numbers(&[tag::OPEN_ROWS, ticket, location(at)]);
                self.ranges(ranges);
                self.numbers(&[asked.len() as u64]);
                for &(address, bytes) in asked {
                    self.span(Span { start: address, end: address });
                    self.numbers(&[bytes]);
                }
            }
            Input::Close(ticket) => {
                let ticket = difference(&mut self.last_ticket, ticket);
                self.numbers(&[tag::CLOSE, ticket]);
            }
            Input::Fault(fault) => {
                let span = Span { start: fault.address, end: fault.address };
                let bits = u64::from(fault.write) | u64::from(fault.window) << 1;
                self.spanned(tag::FAULT, span, &[location(fault.by), bits]);
            }
            Input::Allocate(span) => self.spanned(tag::ALLOCATE, span, &[]),
            Input::Prefetch(span, to) => self.spanned(tag::PREFETCH, span, &[location(to)]),
            Input::Evict(span) => self.spanned(tag::EVICT, span, &[]),
            Input::Discard(span) => self.spanned(tag::DISCARD, span, &[]),
            Input::Free { span, vacant } => {
                self.spanned(tag::FREE, span, &[]);
                self.span(vacant);
            }
            Input::Advise(span, advice, set) => {
                let (advice, at) = match advice {
                    Advice::ReadMostly => (0, Location::Host),
                    Advice::PreferredLocation(at) => (1, at),
                    Advice::AccessedBy(device) => (2, device.into()),
                    Advice::Pin(device) => (3, device.into()),
                };
                self.spanned(tag::ADVISE, span, &[advice, location(at), set.into()]);
            }
            Input::SetBudget(device, bytes) => {
                self.numbers(&[tag::SET_BUDGET, device.0 as u64, bytes]);
            }
            Input::LimitHost { bytes, spill } => {
                self.numbers(&[tag::LIMIT_HOST, bytes, spill.into()])
            }
            Input::BorrowHost(bytes) => self.numbers(&[tag::BORROW_HOST, bytes]),
            Input::RepayHost(bytes) => self.numbers(&[tag::REPAY_HOST, bytes]),
            Input::Outcome { ticket, value } => self.numbers(&[tag::OUTCOME, ticket, value]),
            Input::Packed { ticket, address, bytes } => {
                self.numbers(&[tag::PACKED, ticket]);
                self.span(Span { start: address, end: address });
                self.numbers(&[bytes]);
            }
            Input::RetryWrites => self.numbers(&[tag::RETRY_WRITES]),
            Input::Flush(span) => self.spanned(tag::FLUSH, span, &[]),
            Input::Invalidate(span, device) => {
                self.spanned(tag::INVALIDATE, span, &[device.0 as u64]);
            }
            Input::Heap(ref input) => self.heap_input(input),
        }
    }

    fn heap_input(&mut self, input: &HeapInput) {
        match *input {
            HeapInput::Begin { region, host_limit, planned } => {
                self.numbers(&[tag::HEAP_BEGIN, region.0.into(), host_limit, planned.into()]);
            }
            HeapInput::Allocate(span) => self.spanned(tag::HEAP_ALLOCATE, span, &[]),
            HeapInput::Free(span) => self.spanned(tag::HEAP_FREE, span, &[]),
            HeapInput::Pin(span) => self.spanned(tag::HEAP_PIN, span, &[]),
            HeapInput::Launch { key, ref uses } => {
                self.numbers(&[tag::LAUNCH]);
                self.block.extend(key.to_le_bytes());
                self.ranges(uses);
            }
            HeapInput::End => self.numbers(&[tag::LAUNCH_END]),
            HeapInput::KernelTime { launch, nanoseconds } => {
                self.numbers(&[tag::KERNEL_TIME, launch, nanoseconds]);
            }
        }
    }

    fn ranges(&mut self, ranges: &[(Span, Access)]) {
        self.numbers(&[ranges.len() as u64]);
        for &(span, access) in ranges {
            self.span(span);
            self.numbers(&[match access {
                Access::Read => 0,
                Access::Write => 1,
                Access::Overwrite => 2,
            }]);
        }
    }

    fn spanned(&mut self, tag: u64, span: Span, rest: &[u64]) {
        self.numbers(&[tag]);
        self.span(span);
        self.numbers(rest);
    }

    fn span(&mut self, span: Span) {
        let start = difference(&mut self.last_start, span.start);
        self.numbers(&[start, span.end.wrapping_sub(span.start)]);
    }

    fn numbers(&mut self, numbers: &[u64]) {
        for &(mut number) in numbers {
            while number >= 0x80 {
                self.block.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.block.push(number as u8);
        }
    }
}

/// The zigzag-coded step from `last` to `next`, which becomes `last`.
fn difference(last: &mut u64, next: u64) -> u64 {
    let step = next.wrapping_sub(std::mem::replace(last, next)) as i64;
    ((step << 1) ^ (step >> 63)) as u64
}

fn location(at: Location) -> u64 {
    match at {
        Location::Host => 0,
        Location::Device(device) => (device.0 as u64).saturating_add(1),
    }
}
