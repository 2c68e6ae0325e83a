//! Turns a trace's ids and address ranges into blocks of requests for densely numbered pages.

use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;

use um_core::policy::Page;
use um_core::{Error, Result};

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
    pub fn new(shift: u32, sink: Sink<'a>) -> Self {
        let (ids, words) = (Vec::with_capacity(BLOCK), Vec::with_capacity(BLOCK));
        Self { shift, ids, words, numbers: Numbers::new(), sink, requests: 0, warnings: Vec::new() }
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
        self.numbers.assign(&self.ids, &mut self.words);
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

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Slot {
    id: u64,
    number: u32,
}

const VACANT: Slot = Slot { id: 0, number: u32::MAX };

/// Numbers ids in the order of their first use.
///
/// Replay waits mostly for this table's cache misses. Unlike a `HashMap`, it has one line to
/// fetch for each id and knows its address, so the fetches of a group can be in flight together.
struct Numbers {
    /// Open addressing with linear probing, at most half full.
    slots: Vec<Slot>,
    ids: Vec<u64>,
    /// Random, so that no file can aim its ids at one slot. Numbers do not depend on it.
    seed: u64,
}

impl Numbers {
    const GROUP: usize = 64;

    fn new() -> Self {
        Self { slots: vec![VACANT; 1 << 10], ids: Vec::new(), seed: RandomState::new().hash_one(0) }
    }

    fn home(&self, id: u64) -> usize {
        let fold = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let hash = fold(fold(id ^ self.seed, 0x9e37_79b9_7f4a_7c15), 0xd6e8_feb8_6659_fd93);
        hash as usize & (self.slots.len() - 1)
    }

    /// The slot that holds `id`, or the vacant one where it belongs.
    fn probe(&mut self, mut at: usize, id: u64) -> &mut Slot {
        while { self.slots[at].id } != id && self.slots[at].number != VACANT.number {
            at = (at + 1) & (self.slots.len() - 1);
        }
        &mut self.slots[at]
    }

    /// Adds each id's number to its word.
    fn assign(&mut self, ids: &[u64], words: &mut [Word]) {
        for (ids, words) in ids.chunks(Self::GROUP).zip(words.chunks_mut(Self::GROUP)) {
            if (self.ids.len() + Self::GROUP) * 2 > self.slots.len() {
                self.grow();
            }
            let mut homes = [0; Self::GROUP];
            let mut fetched = 0;
            for (home, id) in homes.iter_mut().zip(ids) {
                *home = self.home(*id);
                fetched ^= self.slots[*home].number;
            }
            black_box(fetched);
            for ((home, &id), word) in homes.into_iter().zip(ids).zip(words) {
                let next = self.ids.len() as u32;
                let slot = self.probe(home, id);
                if slot.number == VACANT.number {
                    *slot = Slot { id, number: next };
                    *word |= next;
                    self.ids.push(id);
                } else {
                    *word |= slot.number;
                }
            }
        }
    }

    fn grow(&mut self) {
        let larger = vec![VACANT; self.slots.len() * 2];
        for slot in std::mem::replace(&mut self.slots, larger) {
            if slot.number != VACANT.number {
                *self.probe(self.home(slot.id), slot.id) = slot;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_keep_their_numbers_as_the_table_grows() {
        let ids: Vec<u64> = (0..5000u64).map(|n| n << 40).chain([u64::MAX]).collect();
        let mut numbers = Numbers::new();
        for _ in 0..2 {
            let mut words = vec![0; ids.len()];
            numbers.assign(&ids, &mut words);
            assert!(words.into_iter().eq(0..5001));
        }
        assert_eq!(numbers.ids, ids);
    }
}
