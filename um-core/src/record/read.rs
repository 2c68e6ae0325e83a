//! Decoding a recording, which may be damaged or cut short.

use std::io::{self, BufRead};

use super::{Header, MAGIC, Record, Refusal, VERSION, tag};
use crate::backend::{Fault, MAX_DEVICES, RegionId, Span};
use crate::engine::{HeapInput, Input, RegionKind, Settings};
use crate::{Access, Advice, Device, Error, ErrorKind, Location, Result};

const MAX_NAME_BYTES: u64 = 1024;

/// Reads a recording: first its [`header`](Self::header), then its records as an iterator.
pub struct Reader<R> {
    header: Header,
    decoder: Decoder<R>,
    /// Set at the end: whether the end record was missing.
    cut: Option<bool>,
}

enum Stop {
    Cut,
    Failed(Error),
}

type Decoded<T> = std::result::Result<T, Stop>;

impl<R: BufRead> Reader<R> {
    /// Reads the header.
    pub fn new(input: R) -> Result<Self> {
        let mut decoder = Decoder { input, offset: 0, last_start: 0, last_ticket: 0 };
        match decoder.header() {
            Ok(header) => Ok(Self { header, decoder, cut: None }),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Cut) => Err(Error::invalid(format!(
                "the recording ends at offset {}, inside its header; record it again",
                decoder.offset
            ))),
        }
    }

    /// The settings of the recorded run.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Whether the records have run out with no end mark, as after a crash.
    pub fn was_cut(&self) -> bool {
        self.cut == Some(true)
    }

    /// How many bytes have been read.
    pub fn offset(&self) -> u64 {
        self.decoder.offset
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.cut.is_some() {
            return None;
        }
        let (cut, last) = match self.decoder.record() {
            Ok(Some(record)) => return Some(Ok(record)),
            Ok(None) => (false, None),
            Err(Stop::Cut) => (true, None),
            Err(Stop::Failed(error)) => (false, Some(Err(error))),
        };
        self.cut = Some(cut);
        last
    }
}

struct Decoder<R> {
    input: R,
    offset: u64,
    last_start: u64,
    last_ticket: u64,
}

impl<R: BufRead> Decoder<R> {
    fn header(&mut self) -> Decoded<Header> {
        for expected in MAGIC {
            if self.byte()? != *expected {
                return Err(Stop::Failed(Error::invalid("this is not a um recording")));
            }
        }
        let version = self.number()?;
        if !(1..=VERSION).contains(&version) {
            return Err(Stop::Failed(Error::invalid(format!(
                "the recording has format version {version}, and this um reads up to {VERSION}; \
                 use a newer um"
            ))));
        }
        let (page_bytes, depth, seed) = (self.number()?, self.number()? as usize, self.number()?);
        let abilities = self.below(if version == 1 { 8 } else { 32 }, "set of capabilities")?;
        let devices = self.below(MAX_DEVICES as u64 + 1, "number of devices")?;
        let settings = Settings {
            page_bytes,
            budgets: (0..devices).map(|_| self.number()).collect::<Decoded<_>>()?,
            depth,
            seed,
            in_place: abilities & 1 != 0,
            peer_copies: abilities & 2 != 0,
            coherent: abilities & 4 != 0,
            pack: abilities & 8 != 0,
            files_stay: abilities & 16 != 0,
        };
        Ok(Header { settings, backend: self.name()?, policy: self.name()?, prefetch: self.name()? })
    }

    fn record(&mut self) -> Decoded<Option<Record>> {
        let mut refusals = Vec::new();
        loop {
            match self.number()? {
                tag::END => return Ok(None),
                tag::REFUSAL => {
                    use ErrorKind::*;
                    let request = self.number()?;
                    let kind =
                        self.one_of(&[OutOfDeviceMemory, OutOfHostMemory, Driver], "cause")?;
                    refusals.push(Refusal { request, kind });
                }
                tag => return Ok(Some(Record { input: self.input(tag)?, refusals })),
            }
        }
    }

    fn input(&mut self, tag: u64) -> Decoded<Input> {
        Ok(match tag {
            tag::RESERVE => {
                let (region, bytes) = (self.region()?, self.number()?);
                let kind = match self.number()? {
                    0 => RegionKind::Paged,
                    1 => RegionKind::SmallBuffers,
                    2 => RegionKind::File,
                    3 => RegionKind::Adopted,
                    other => RegionKind::AlwaysMapped(Device(other as usize - 4)),
                };
                Input::Reserve { region, bytes, kind }
            }
            tag::UNRESERVE => Input::Unreserve(self.region()?),
            tag::OPEN => {
                let (ticket, at) = (self.ticket()?, self.location()?);
                Input::Open { ticket, at, ranges: self.ranges()? }
            }
            tag::OPEN_ROWS => {
                let (ticket, at, ranges) = (self.ticket()?, self.location()?, self.ranges()?);
                let asked = (0..self.number()?).map(|_| Ok((self.span()?.start, self.number()?)));
                Input::OpenRows { ticket, at, ranges, asked: asked.collect::<Decoded<_>>()? }
            }
            tag::CLOSE => Input::Close(self.ticket()?),
            tag::FAULT => {
                let (address, by) = (self.span()?.start, self.location()?);
                let bits = self.below(4, "kind of fault")?;
                Input::Fault(Fault { address, by, write: bits & 1 != 0, window: bits & 2 != 0 })
            }
            tag::ALLOCATE => Input::Allocate(self.span()?),
            tag::PREFETCH => Input::Prefetch(self.span()?, self.location()?),
            tag::EVICT => Input::Evict(self.span()?),
            tag::DISCARD => Input::Discard(self.span()?),
            tag::FREE => Input::Free { span: self.span()?, vacant: self.span()? },
            tag::ADVISE => {
                let span = self.span()?;
                let advice = match (self.number()?, self.location()?) {
                    (0, _) => Advice::ReadMostly,
                    (1, at) => Advice::PreferredLocation(at),
                    (2, Location::Device(device)) => Advice::AccessedBy(device),
                    (3, Location::Device(device)) => Advice::Pin(device),
                    _ => return Err(self.damaged("advice")),
                };
                Input::Advise(span, advice, self.one_of(&[false, true], "advice")?)
            }
            tag::SET_BUDGET => Input::SetBudget(Device(self.number()? as usize), self.number()?),
            tag::LIMIT_HOST => Input::LimitHost {
                bytes: self.number()?,
                spill: self.one_of(&[false, true], "host limit")?,
            },
            tag::BORROW_HOST => Input::BorrowHost(self.number()?),
            tag::REPAY_HOST => Input::RepayHost(self.number()?),
            tag::OUTCOME => Input::Outcome { ticket: self.number()?, value: self.number()? },
            tag::PACKED => Input::Packed {
                ticket: self.number()?,
                address: self.span()?.start,
                bytes: self.number()?,
            },
            tag::RETRY_WRITES => Input::RetryWrites,
            tag::FLUSH => Input::Flush(self.span()?),
            tag::RESERVE_FILE => {
                let (region, bytes) = (self.region()?, self.number()?);
                let blank = self.one_of(&[false, true], "kind of file")?;
                Input::Reserve { region, bytes, kind: RegionKind::WritableFile { blank } }
            }
            tag::INVALIDATE => Input::Invalidate(self.span()?, Device(self.number()? as usize)),
            _ => Input::Heap(self.heap_input(tag)?),
        })
    }

    fn heap_input(&mut self, tag: u64) -> Decoded<HeapInput> {
        Ok(match tag {
            tag::HEAP_BEGIN => HeapInput::Begin {
                region: self.region()?,
                host_limit: self.number()?,
                planned: self.one_of(&[false, true], "heap")?,
            },
            tag::HEAP_ALLOCATE => HeapInput::Allocate(self.span()?),
            tag::HEAP_FREE => HeapInput::Free(self.span()?),
            tag::HEAP_PIN => HeapInput::Pin(self.span()?),
            tag::LAUNCH => {
                let mut key = [0; 8];
                for byte in &mut key {
                    *byte = self.byte()?;
                }
                HeapInput::Launch { key: u64::from_le_bytes(key), uses: self.ranges()? }
            }
            tag::LAUNCH_END => HeapInput::End,
            tag::KERNEL_TIME => {
                HeapInput::KernelTime { launch: self.number()?, nanoseconds: self.number()? }
            }
            _ => return Err(self.damaged("record")),
        })
    }

    fn ranges<List: FromIterator<(Span, Access)>>(&mut self) -> Decoded<List> {
        let accesses = [Access::Read, Access::Write, Access::Overwrite];
        (0..self.number()?).map(|_| Ok((self.span()?, self.one_of(&accesses, "access")?))).collect()
    }

    fn damaged(&self, what: &str) -> Stop {
        Stop::Failed(Error::invalid(format!(
            "the recording is damaged: a bad {what} ends at offset {}; cut the file before it to \
             replay the earlier part",
            self.offset
        )))
    }

    fn byte(&mut self) -> Decoded<u8> {
        let mut byte = [0];
        match self.input.read_exact(&mut byte) {
            Ok(()) => self.offset += 1,
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => return Err(Stop::Cut),
            Err(cause) => {
                let message = format!("cannot read the recording at offset {}", self.offset);
                return Err(Stop::Failed(Error::with_source(
                    ErrorKind::InvalidInput,
                    message,
                    cause,
                )));
            }
        }
        Ok(byte[0])
    }

    fn number(&mut self) -> Decoded<u64> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(self.damaged("number"))
    }

    fn below(&mut self, limit: u64, what: &str) -> Decoded<u64> {
        Some(self.number()?).filter(|number| *number < limit).ok_or_else(|| self.damaged(what))
    }

    fn one_of<T: Copy>(&mut self, choices: &[T], what: &str) -> Decoded<T> {
        Ok(choices[self.below(choices.len() as u64, what)? as usize])
    }

    fn name(&mut self) -> Decoded<String> {
        let len = self.below(MAX_NAME_BYTES + 1, "name")?;
        let bytes = (0..len).map(|_| self.byte()).collect::<Decoded<_>>()?;
        String::from_utf8(bytes).map_err(|_| self.damaged("name"))
    }

    fn region(&mut self) -> Decoded<RegionId> {
        Ok(RegionId(self.below(RegionId::COUNT.into(), "region")? as u32))
    }

    fn location(&mut self) -> Decoded<Location> {
        let device = self.number()?.checked_sub(1);
        Ok(device.map_or(Location::Host, |device| Device(device as usize).into()))
    }

    fn ticket(&mut self) -> Decoded<u64> {
        self.last_ticket = advanced(self.last_ticket, self.number()?);
        Ok(self.last_ticket)
    }

    fn span(&mut self) -> Decoded<Span> {
        self.last_start = advanced(self.last_start, self.number()?);
        let start = self.last_start;
        let end = start.checked_add(self.number()?).ok_or_else(|| self.damaged("range"))?;
        Ok(Span { start, end })
    }
}

fn advanced(last: u64, zigzag: u64) -> u64 {
    last.wrapping_add((zigzag >> 1) ^ (zigzag & 1).wrapping_neg())
}
