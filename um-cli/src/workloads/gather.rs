//! `um run gather`: summing picked rows of a buffer whose word i holds i. The checksum is checked
//! against a closed form, so a lost or stale byte fails the run.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use um::{Error, ErrorKind, Result};

use super::generate::{sum_of_words, zipf_pick};
use super::sweep::sum_of;
use crate::device::kernel::{Kernel, RESIDENT_BLOCKS, exclusive, shared};
use crate::device::{Device, Scratch};
use crate::harness::flags::{Access, Flags, count, size, whole_rows};
use crate::harness::{Job, Origin, Outcome, Report, Session, check_fits};

#[derive(clap::Args)]
pub struct Args {
    /// The size of the table [default: 64MiB]
    #[arg(long, value_parser = size)]
    size: Option<u64>,
    /// How many rows to pick
    #[arg(long, default_value_t = 10_000, value_name = "N", value_parser = count::<u64>)]
    rows: u64,
    /// The skew towards the first rows; 0 is uniform
    #[arg(long, value_name = "ALPHA", default_value_t = 1.0, value_parser = skew)]
    #[arg(allow_negative_numbers = true)]
    zipf: f64,
    /// How many of them a pass takes
    #[arg(long, default_value_t = 1 << 20, value_name = "N", value_parser = count::<u32>)]
    batch: u32,
    /// Copy them to a buffer by um's own gather, in the order picked, instead of summing them
    #[arg(long)]
    copy: bool,
}

fn skew(text: &str) -> Result<f64, &'static str> {
    let alpha = text.trim().parse().ok().filter(|alpha: &f64| alpha.is_finite() && *alpha >= 0.0);
    alpha.ok_or("it must be a number from 0 up, such as 0 (uniform) or 1.1")
}

const WORDS: u64 = Gather::ROW_BYTES / 4;

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    if args.copy && flags.access == Access::Fault {
        return Err(Error::invalid("--copy takes leases; leave out --access fault"));
    }
    let bytes = whole_rows(args.size.unwrap_or(64 << 20), Gather::ROW_BYTES)?;
    let batch = args.rows.min(args.batch.into());
    let mut session = Session::start(flags, bytes, Origin::generated(args.size))?;
    let held = batch * if args.copy { Gather::ROW_BYTES } else { 16 };
    check_fits(&session.manager, "a batch", held)?;
    let mut data = session.generate(bytes, |index| index as u32)?;
    data.reach = data.reach.whole();
    let draw = |pass: u64| -> Vec<usize> {
        let (first, rows) = (pass.saturating_mul(batch), bytes / Gather::ROW_BYTES);
        let pick = |index| zipf_pick(flags.seed, first + index as u64, rows, args.zipf) as usize;
        (0..batch.min(args.rows.saturating_sub(first)) as usize).into_par_iter().map(pick).collect()
    };
    let (passes, mut expected) = (args.rows.div_ceil(batch), 0u64);
    let mut expect = |picks: &[usize]| {
        let sums = picks.iter().map(|&row| sum_of_words(row as u64 * WORDS, WORDS));
        expected = sums.fold(expected, u64::wrapping_add);
    };

    let (stream, row_len) = (session.device.stream().clone(), Gather::ROW_BYTES as usize);
    if args.copy {
        session.checked_passes(
            passes,
            &mut (session.manager.alloc::<u8>(held as usize)?, draw(0)),
            |(out, picks), _| {
                let mut out = out.slice_mut(..picks.len() * row_len)?;
                data.buffer.gather(row_len, picks, &mut out, &stream)
            },
            |(out, picks), pass| {
                check_copies(&out.read(..)?, picks)?;
                expect(&std::mem::replace(picks, draw(pass + 1)));
                Ok(())
            },
        )?;
        return session.finish(Outcome::verified(expected));
    }
    let mut job = Gather::new(&session.device, batch as usize)?;
    let mut prepare = |job: &mut Gather, pass| {
        let picks = draw(pass);
        expect(&picks);
        job.pick(bytemuck::cast_slice(&picks))
    };
    prepare(&mut job, 0)?;
    let next =
        |job: &mut Gather, pass| if pass + 1 < passes { prepare(job, pass + 1) } else { Ok(()) };
    session.checked_passes(passes, &mut job, |job, _| data.pass(job), next)?;
    session.finish(Outcome::checksum(job.total()?, expected)?)
}

fn check_copies(copies: &[u8], picks: &[usize]) -> Result<()> {
    let rows = bytemuck::cast_slice::<u8, u32>(copies).par_chunks(WORDS as usize);
    let differs = |(words, &row): (&[u32], &usize)| {
        words.iter().zip(row as u64 * WORDS..).any(|(word, index)| *word != index as u32)
    };
    rows.zip(picks).position_first(differs).map_or(Ok(()), |at| {
        let message = format!("wrong result: copy {at} is not row {}", picks[at]);
        Err(Error::new(ErrorKind::Kernel, message))
    })
}

pub struct Gather {
    device: Device,
    picks: Scratch<u64>,
    pick_count: usize,
    total: Scratch<u64>,
}

impl Gather {
    pub const ROW_BYTES: u64 = SumRows::ROW_BYTES;

    /// It can hold `capacity` picks at a time.
    pub fn new(device: &Device, capacity: usize) -> Result<Self> {
        let (picks, total) = (Scratch::new(device, capacity)?, Scratch::from_slice(device, &[0])?);
        Ok(Self { device: device.clone(), picks, pick_count: 0, total })
    }

    /// Sets the rows that later passes read.
    pub fn pick(&mut self, rows: &[u64]) -> Result<()> {
        self.picks.write(rows)?;
        self.pick_count = rows.len();
        Ok(())
    }

    /// Waits for the sum over all passes, modulo 2^64.
    pub fn total(&self) -> Result<u64> {
        Ok(self.total.read()?[0])
    }
}

impl Job for Gather {
    fn row_bytes(&self) -> usize {
        Self::ROW_BYTES as usize
    }

    unsafe fn launch(&mut self, rows: u64, piece: Range<usize>) -> Result<()> {
        let kernel = SumRows {
            rows,
            first: piece.start as u64 / Self::ROW_BYTES,
            count: piece.len() as u64 / Self::ROW_BYTES,
            picks: self.picks.address(),
            pick_count: self.pick_count as u64,
            total: self.total.address(),
        };
        // SAFETY: the caller vouches for the rows, and our scratch outlives the stream's work.
        unsafe { self.device.launch(kernel) }
    }
}

/// Adds the words of each picked row to the `u64` at `total`. `rows` holds the `count` rows from
/// row `first` on, and picks of other rows are skipped.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SumRows {
    pub rows: u64,
    pub first: u64,
    pub count: u64,
    pub picks: u64,
    pub pick_count: u64,
    pub total: u64,
}

impl SumRows {
    pub const ROW_BYTES: u64 = 512;
}

impl Kernel for SumRows {
    const NAME: &'static str = "gather";

    fn blocks(&self, processors: u64) -> u64 {
        self.pick_count.div_ceil(32).min(2 * RESIDENT_BLOCKS * processors)
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        // SAFETY: the caller vouches for the fields, and only rows below `count` are read.
        unsafe {
            let total = &mut exclusive::<u64>(self.total, 1)[0];
            for pick in shared::<u64>(self.picks, self.pick_count) {
                let row = pick.wrapping_sub(self.first);
                if row < self.count {
                    let words = shared(self.rows + row * Self::ROW_BYTES, Self::ROW_BYTES / 4);
                    *total = total.wrapping_add(sum_of(words));
                }
            }
        }
    }
}
