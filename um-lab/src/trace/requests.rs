//! Turns a trace's ids and address ranges into blocks of requests for densely numbered pages.

use um_core::policy::Page;
use um_core::{Error, Result};

use super::numbers::Numbers;
use super::{Contents, empty};

/// The most distinct pages in a trace.
pub(crate) const MAX_PAGES: u64 = 1 << 27;
/// The most pages that one request may cover.
pub(crate) const MAX_REQUEST_PAGES: u64 = 1 << 22;
const BLOCK: usize = 1 << 13;

/// A page's number and two flags, in the form that is kept between runs.
pub(crate) type Word = u32;

/// One use of one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Request(pub Word);

impl Request {
    const WRITE: Word = 1 << 31;
    const JOINED: Word = 1 << 30;

    pub fn page(self) -> Page {
        Page::new(self.0 & (Self::JOINED - 1))
    }

    pub fn is_write(self) -> bool {
        self.0 & Self::WRITE != 0
    }

    /// Whether the GPU reported it in the same batch of faults as the request before.
    pub fn is_joined(self) -> bool {
        self.0 & Self::JOINED != 0
    }
}

/// Takes a block of [`Request`] words, and the ids of all pages numbered so far.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[Word], &[u64]) -> Result<()>;

pub(super) struct Collector<'a> {
    /// Turns a value into a page id: 0 for ids, the page size's logarithm for addresses.
    shift: u32,
    ids: Vec<u64>,
    /// The flags of each id, until `flush` adds the page's number.
    words: Vec<Word>,
    numbers: Numbers,
    sink: Sink<'a>,
    requests: u64,
    pub warnings: Vec<String>,
}

impl<'a> Collector<'a> {
    pub fn new(shift: u32, sink: Sink<'a>) -> Result<Self> {
        let (ids, words) = (Vec::with_capacity(BLOCK), Vec::with_capacity(BLOCK));
        Ok(Self {
            shift,
            ids,
            words,
            numbers: Numbers::new()?,
            sink,
            requests: 0,
            warnings: Vec::new(),
        })
    }

    /// Adds a request for the page that an id or address names.
    #[inline]
    pub fn push(&mut self, value: u64, write: bool) -> Result<()> {
        self.push_fault(value, write, false)
    }

    #[inline]
    pub fn push_fault(&mut self, value: u64, write: bool, joined: bool) -> Result<()> {
        self.ids.push(value >> self.shift);
        self.words.push(Word::from(write) * Request::WRITE + Word::from(joined) * Request::JOINED);
        if self.ids.len() == BLOCK { self.flush() } else { Ok(()) }
    }

    /// Adds a request for each page that the bytes touch. `locate` places a problem in the file.
    pub fn push_range(
        &mut self,
        address: u64,
        bytes: u64,
        write: bool,
        locate: impl Fn(String) -> Error,
    ) -> Result<()> {
        let Some(reach) = bytes.checked_sub(1) else { return Ok(()) };
        let last = address.checked_add(reach).ok_or_else(|| {
            locate(format!("{bytes} bytes at {address:#x} pass the last address; correct the size"))
        })?;
        let (first, last) = (address >> self.shift, last >> self.shift);
        if last - first >= MAX_REQUEST_PAGES {
            return Err(locate(format!(
                "a request of {bytes} bytes is over the limit of {MAX_REQUEST_PAGES} pages; \
                 correct the size, or pass a larger --page-size"
            )));
        }
        (first..=last).try_for_each(|page| self.push(page << self.shift, write))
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

    pub fn finish(mut self) -> Result<Contents> {
        self.flush()?;
        if self.requests == 0 {
            return Err(empty());
        }
        Ok(Contents { requests: self.requests, ids: self.numbers.ids, warnings: self.warnings })
    }
}
