//! `um run sweep` and `um run gather`, over a buffer whose word i holds i. Each checks its checksum
//! against a closed form, so a lost or stale byte fails the run.

use rayon::prelude::*;
use um::Result;

use super::flags::{Flags, count, size, whole_rows};
use super::report::{Outcome, Report};
use super::session::{Origin, Session};
use crate::generate::zipf_pick;
use crate::work::{Gather, Sweep};

/// The picks of one kernel: 512 MiB of rows.
const BATCH: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct SweepArgs {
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

#[derive(clap::Args)]
pub struct GatherArgs {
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
}

fn skew(text: &str) -> Result<f64, &'static str> {
    let alpha = text.trim().parse().ok().filter(|alpha: &f64| alpha.is_finite() && *alpha >= 0.0);
    alpha.ok_or("it must be a number from 0 up, such as 0 (uniform) or 1.1")
}

/// The sum of `count` consecutive words from `first` on, each modulo 2^32; itself modulo 2^64.
fn sum_of_words(first: u64, count: u64) -> u64 {
    let below = |end: u128| {
        let triangle = |n: u128| n * n.saturating_sub(1) / 2;
        (end >> 32) * triangle(1 << 32) + triangle(end % (1 << 32))
    };
    (below(u128::from(first) + u128::from(count)) - below(first.into())) as u64
}

pub fn sweep(args: &SweepArgs, flags: &Flags) -> Result<Report> {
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

pub fn gather(args: &GatherArgs, flags: &Flags) -> Result<Report> {
    const WORDS: u64 = Gather::ROW_BYTES / 4;
    let bytes = whole_rows(args.size.unwrap_or(64 << 20), Gather::ROW_BYTES)?;
    let mut session = Session::start(flags, bytes, Origin::generated(args.size))?;
    let mut data = session.generate(bytes, |index| index as u32)?;
    data.reach = data.reach.whole();
    let mut job = Gather::new(&session.device, args.rows.min(BATCH) as usize)?;
    let mut expected = 0u64;
    session.passes(args.rows.div_ceil(BATCH), |batch| {
        let (first, rows) = (batch * BATCH, bytes / Gather::ROW_BYTES);
        let picks: Vec<u64> = (0..BATCH.min(args.rows - first) as usize)
            .into_par_iter()
            .map(|index| zipf_pick(flags.seed, first + index as u64, rows, args.zipf))
            .collect();
        let sums = picks.iter().map(|row| sum_of_words(row * WORDS, WORDS));
        expected = sums.fold(expected, u64::wrapping_add);
        job.pick(&picks)?;
        data.pass(&mut job)
    })?;
    session.finish(Outcome::checksum(job.total()?, expected)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closed_form_holds_where_words_wrap() {
        for first in [0, 5, (1 << 32) - 3, (7 << 32) - 1] {
            let plain: u64 = (first..first + 10).map(|word| word % (1 << 32)).sum();
            assert_eq!(sum_of_words(first, 10), plain);
        }
        assert_eq!(sum_of_words(9, 2 << 32), (1 << 32) * ((1 << 32) - 1));
    }
}
