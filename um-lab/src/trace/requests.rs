//! Turns a trace's ids and address ranges into blocks of requests for densely numbered pages.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

pub(crate) use um_core::policy::demand::Request;
use um_core::{Error, Result};

use super::lines::empty;
use super::numbers::{Numbers, Word};

/// The most distinct pages in a trace.
pub(crate) const MAX_PAGES: u64 = 1 << 27;
/// The most pages that one request may cover.
pub(crate) const MAX_REQUEST_PAGES: u64 = 1 << 22;
const BLOCK: usize = 1 << 13;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Op {
    Read,
    Write,
    Delete,
    Skip,
}

/// Takes a block of [`Request`] words, and the ids of all pages numbered so far.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[Word], &[u64]) -> Result<()>;

/// What reading a whole trace found.
#[derive(Default)]
pub(crate) struct Contents {
    pub requests: u64,
    /// The trace's own id of each page, by page number.
    pub ids: Vec<u64>,
    pub warnings: Vec<String>,
    /// The format, the flags that read it so, and the lines that gave no request.
    pub reading: String,
}

pub(super) struct Collector<'a> {
    /// Turns a value into a page id: 0 for ids, the page size's logarithm for addresses.
    pub shift: u32,
    ids: Vec<u64>,
    /// The flags of each id, until `flush` adds the page's number.
    words: Vec<Word>,
    numbers: Numbers,
    sink: Sink<'a>,
    requests: u64,
    skipped: BTreeMap<&'static str, u64>,
    pub warnings: Vec<String>,
}

impl<'a> Collector<'a> {
    pub fn new(shift: u32, sink: Sink<'a>) -> Result<Self> {
        let (ids, words, requests, skipped, warnings) = Default::default();
        Ok(Self { shift, ids, words, numbers: Numbers::new()?, sink, requests, skipped, warnings })
    }

    /// Adds a read of the page that an id or address names.
    #[inline]
    pub fn push(&mut self, value: u64) -> Result<()> {
        self.push_word(value >> self.shift, 0)
    }

    pub fn push_fault(&mut self, address: u64, op: Op, joined: bool) -> Result<()> {
        let write = Word::from(op == Op::Write) * Request::WRITE;
        self.push_word(address >> self.shift, write + Word::from(joined) * Request::JOINED)
    }

    pub fn push_page(&mut self, id: u64, op: Op) -> Result<()> {
        if op != Op::Delete {
            return self.push_word(id, Word::from(op == Op::Write) * Request::WRITE);
        }
        // A page that was never requested is none of the trace's.
        self.flush()?;
        let Some(number) = self.numbers.find(id) else { return Ok(()) };
        (self.sink)(&[number | Request::DELETE], &self.numbers.ids)
    }

    #[inline]
    fn push_word(&mut self, id: u64, flags: Word) -> Result<()> {
        self.ids.push(id);
        self.words.push(flags);
        if self.ids.len() == BLOCK { self.flush() } else { Ok(()) }
    }

    /// The pages that `length` bytes or ids touch. There must be at least one.
    pub fn pages(&self, start: u64, length: u64) -> Result<RangeInclusive<u64>, String> {
        let last = start.checked_add(length - 1).ok_or_else(|| {
            format!("a size of {length} at {start:#x} passes the last address; correct the size")
        })?;
        let (first, last) = (start >> self.shift, last >> self.shift);
        if last - first >= MAX_REQUEST_PAGES {
            return Err(format!(
                "a size of {length} is over the limit of {MAX_REQUEST_PAGES} pages; correct the \
                 size, or pass a larger --page-size"
            ));
        }
        Ok(first..=last)
    }

    /// Counts lines or records that gave no request.
    pub fn skip(&mut self, why: &'static str, count: u64) {
        *self.skipped.entry(why).or_default() += count;
    }

    fn flush(&mut self) -> Result<()> {
        self.numbers.assign(&self.ids, &mut self.words)?;
        if self.numbers.ids.len() as u64 > MAX_PAGES {
            return Err(Error::invalid(format!(
                "it has more than the limit of {MAX_PAGES} distinct pages; pass a larger \
                 --page-size, or replay a part of it"
            )));
        }
        (self.sink)(&self.words, &self.numbers.ids)?;
        self.requests += self.ids.len() as u64;
        self.ids.clear();
        self.words.clear();
        Ok(())
    }

    /// `how` names the format and the flags.
    pub fn finish(mut self, how: &str) -> Result<Contents> {
        self.flush()?;
        let kinds = self.skipped.iter().filter(|(_, count)| **count > 0);
        let kinds: Vec<String> = kinds.map(|(why, count)| format!("{count} {why}")).collect();
        let skipped = if kinds.is_empty() { "none".to_owned() } else { kinds.join(", ") };
        let reading = format!("read as {how}; lines skipped: {skipped}");
        if self.requests == 0 {
            return Err(Error::invalid(format!("{} (it was {reading})", empty())));
        }
        Ok(Contents {
            requests: self.requests,
            ids: self.numbers.ids,
            warnings: self.warnings,
            reading,
        })
    }
}
