//! `um run sweep`: summing every word of a buffer whose word i holds i, and perhaps adding to each.
//! The checksum is checked against a closed form, so a lost or stale byte fails the run.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use um::Result;

use super::generate::sum_of_words;
use crate::device::kernel::{Kernel, RESIDENT_BLOCKS, THREADS, exclusive, shared};
use crate::device::{Device, Scratch};
use crate::harness::flags::{Flags, count, size, whole_rows};
use crate::harness::{Job, Origin, Outcome, Report, Session};

#[derive(clap::Args)]
pub struct Args {
    /// The size of the buffer [default: 64MiB]
    #[arg(long, value_parser = size)]
    size: Option<u64>,
    /// How many times to read it
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = count::<u64>)]
    passes: u64,
    /// Add 1 to each word after reading it
    #[arg(long)]
    write: bool,
}

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    let bytes = whole_rows(args.size.unwrap_or(64 << 20), 4)?;
    let mut session = Session::start(flags, bytes, Origin::generated(args.size))?;
    let mut data = session.generate(bytes, |index| index as u32)?;
    let mut job = Sweep::new(&session.device, args.write.into())?;
    let mut expected = 0u64;
    session.passes(args.passes, |pass| {
        expected =
            expected.wrapping_add(sum_of_words(if args.write { pass } else { 0 }, bytes / 4));
        data.pass(&mut job)
    })?;
    session.finish(Outcome::checksum(job.total()?, expected)?)
}

pub struct Sweep {
    device: Device,
    add: u32,
    total: Scratch<u64>,
}

impl Sweep {
    /// Each pass adds `add` to every word after summing it. With 0 it only reads.
    pub fn new(device: &Device, add: u32) -> Result<Self> {
        Ok(Self { device: device.clone(), add, total: Scratch::from_slice(device, &[0])? })
    }

    /// Waits for the sum over all passes, modulo 2^64.
    pub fn total(&self) -> Result<u64> {
        Ok(self.total.read()?[0])
    }
}

impl Job for Sweep {
    fn row_bytes(&self) -> usize {
        4
    }

    fn writes(&self) -> bool {
        self.add != 0
    }

    unsafe fn launch(&mut self, words: u64, piece: Range<usize>) -> Result<()> {
        let (count, add, total) = (piece.len() as u64 / 4, self.add.into(), self.total.address());
        // SAFETY: the caller vouches for the words, and `total` outlives the stream's work.
        unsafe { self.device.launch(SumWords { words, count, add, total }) }
    }
}

#[inline(always)]
pub(super) fn sum_of(words: &[u32]) -> u64 {
    words.iter().fold(0, |sum, &word| sum.wrapping_add(word.into()))
}

/// Adds `count` words to the `u64` at `total`, and then `add` to each word unless it is 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SumWords {
    pub words: u64,
    pub count: u64,
    pub add: u64,
    pub total: u64,
}

impl Kernel for SumWords {
    const NAME: &'static str = "sweep";

    fn blocks(&self, processors: u64) -> u64 {
        self.count.div_ceil(16 * u64::from(THREADS)).min(RESIDENT_BLOCKS * processors)
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        // SAFETY: the caller vouches for the fields. Words that are only read stay shared.
        unsafe {
            let total = &mut exclusive::<u64>(self.total, 1)[0];
            if self.add == 0 {
                *total = total.wrapping_add(sum_of(shared(self.words, self.count)));
                return;
            }
            let (mut sum, add) = (*total, self.add as u32);
            for word in exclusive::<u32>(self.words, self.count) {
                sum = sum.wrapping_add((*word).into());
                *word = word.wrapping_add(add);
            }
            *total = sum;
        }
    }
}
