//! Recordings: the settings and every input of an engine, so that a run can be replayed.
//!
//! # Format, version 2
//!
//! Numbers are unsigned LEB128. A *span* is its start, as the zigzag-coded difference from the
//! previous span's start, then its length. A *location* is 0 for the host, or 1 + the device. A
//! *name* is a length and that many bytes of UTF-8.
//!
//! The file starts with the 8 bytes `\x89UMTRACE`, the version, the page size, the depth, the seed,
//! capability bits (1 in place, 2 peer copies, 4 coherent, 8 packing, 16 files are not packed on the
//! host), the number of devices and a budget for
//! each, and the names of the back end, the policy and the prefetcher. Records follow, each a tag
//! and its fields:
//!
//! | Tag | Record | Fields |
//! | --- | --- | --- |
//! | 0 | end of the recording | |
//! | 1 | reserve | region, bytes, kind (0 paged, 1 small buffers, 2 file, 3 adopted, 4 + device always mapped) |
//! | 2 | unreserve | region |
//! | 3 | open | zigzag ticket difference, location, count, then a span and an access (0 read, 1 write, 2 overwrite) for each |
//! | 4 | close | zigzag ticket difference |
//! | 5 | fault | span of length 0, location, bits (1 write, 2 window) |
//! | 6 | allocate | span |
//! | 7 | prefetch | span, location |
//! | 8 | evict | span |
//! | 9 | discard | span |
//! | 10 | free | span, vacant span |
//! | 11 | advise | span, advice (0 read mostly, 1 preferred location, 2 accessed by, 3 pin), location, 1 to set or 0 to unset |
//! | 12 | set budget | device, bytes |
//! | 13 | invalidate | span, device |
//! | 14 | refusal, for the next record | which of its requests for memory, from 0; cause (0 device memory, 1 host memory, 2 other) |
//! | 15 | limit the host | bytes, 1 with a spill file or 0 |
//! | 16, 17 | borrow, repay host memory | bytes |
//! | 18 | outcome of a step | its ticket, value (0 failed) |
//! | 19 | retry writes | |
//! | 20 | flush | span |
//! | 21 | reserve for a writable file | region, bytes, 1 if it is new or 0 |
//! | 30 | open by index | as open; then a count, and a span of length 0 and the bytes asked of its page for each |
//! | 31 | packed size | the step's ticket, a span of length 0 for its page, bytes |
//! | 32 | heap begins | region, host limit, 1 if planned or 0 |
//! | 33, 34, 35 | heap allocate, free, pin | span |
//! | 36 | launch | key as 8 little-endian bytes, count, then a span and an access for each |
//! | 37 | launch ends | |
//! | 38 | kernel time | which of the launches that ended, from 0; nanoseconds |
//!
//! Version 1 is the same, without the tags from 15 on.
//!
//! A ticket difference is from the ticket of the previous open or close. A file without the end
//! record was cut short, and its whole records still replay.

mod read;
mod write;

pub use read::Reader;
pub use write::Writer;

use crate::backend::{Frame, Span};
use crate::engine::{Input, Settings, Supply};
use crate::{Error, ErrorKind, Result};

/// The first bytes of every recording.
pub const MAGIC: &[u8; 8] = b"\x89UMTRACE";
/// The format version that is written. Every earlier one is still read.
pub const VERSION: u64 = 2;

mod tag {
    pub const END: u64 = 0;
    pub const RESERVE: u64 = 1;
    pub const UNRESERVE: u64 = 2;
    pub const OPEN: u64 = 3;
    pub const CLOSE: u64 = 4;
    pub const FAULT: u64 = 5;
    pub const ALLOCATE: u64 = 6;
    pub const PREFETCH: u64 = 7;
    pub const EVICT: u64 = 8;
    pub const DISCARD: u64 = 9;
    pub const FREE: u64 = 10;
    pub const ADVISE: u64 = 11;
    pub const SET_BUDGET: u64 = 12;
    pub const INVALIDATE: u64 = 13;
    pub const REFUSAL: u64 = 14;
    pub const LIMIT_HOST: u64 = 15;
    pub const BORROW_HOST: u64 = 16;
    pub const REPAY_HOST: u64 = 17;
    pub const OUTCOME: u64 = 18;
    pub const RETRY_WRITES: u64 = 19;
    pub const FLUSH: u64 = 20;
    pub const RESERVE_FILE: u64 = 21;
    pub const OPEN_ROWS: u64 = 30;
    pub const PACKED: u64 = 31;
    pub const HEAP_BEGIN: u64 = 32;
    pub const HEAP_ALLOCATE: u64 = 33;
    pub const HEAP_FREE: u64 = 34;
    pub const HEAP_PIN: u64 = 35;
    pub const LAUNCH: u64 = 36;
    pub const LAUNCH_END: u64 = 37;
    pub const KERNEL_TIME: u64 = 38;
}

/// What a recording says of its run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// The engine's settings.
    pub settings: Settings,
    /// The back end's name.
    pub backend: String,
    /// The policy's name, which may be a user's own.
    pub policy: String,
    /// The prefetcher's name, which may be a user's own.
    pub prefetch: String,
}

/// A request for memory that the machine turned down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// Which of the input's requests it was, from 0.
    pub request: u64,
    /// The kind of the error.
    pub kind: ErrorKind,
}

/// One input, with the answers that it got. Inputs that failed are recorded too, because they may
/// have moved pages; they fail in replay as well.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The input.
    pub input: Input,
    /// Its requests for memory that were refused.
    pub refusals: Vec<Refusal>,
}

impl Record {
    /// A machine that answers as the recorded one did.
    pub fn supply(&self) -> impl Supply {
        Recorded { refusals: &self.refusals, asked: 0 }
    }
}

struct Recorded<'a> {
    refusals: &'a [Refusal],
    asked: u64,
}

impl Recorded<'_> {
    fn answer(&mut self) -> Result<()> {
        self.asked += 1;
        match self.refusals.split_first() {
            Some((refusal, rest)) if refusal.request < self.asked => {
                self.refusals = rest;
                Err(Error::new(refusal.kind, "the recorded run was refused this memory"))
            }
            _ => Ok(()),
        }
    }
}

impl Supply for Recorded<'_> {
    fn frame(&mut self, _frame: Frame) -> Result<()> {
        self.answer()
    }

    fn host_page(&mut self, _page: Span) -> Result<()> {
        self.answer()
    }
}
