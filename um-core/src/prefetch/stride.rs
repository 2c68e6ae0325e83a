//! Finds constant strides, up or down, between the starts of runs of adjacent pages.
//!
//! Runs may take turns in up to [`MOST_LANES`] lanes, each with a stride of its own: the operands
//! of a kernel, or a sweep and an accumulator, whose stride is 0.

use std::collections::VecDeque;

use super::{Lookahead, Prefetcher, expect_all};

const MOST_LANES: usize = 8;

#[derive(Clone, Copy)]
struct Run {
    start: u64,
    len: u64,
}

#[derive(Default)]
pub(super) struct Stride {
    /// The newest is first.
    runs: VecDeque<Run>,
    /// Whether the newest run's lease is still being observed.
    open: bool,
}

impl Stride {
    /// Ends a lease for which no prediction is wanted.
    pub fn end_lease(&mut self) {
        self.open = false;
    }

    fn stride(&self, run: usize, lanes: usize) -> u64 {
        self.runs[run].start.wrapping_sub(self.runs[run + lanes].start)
    }

    /// The fewest lanes in which every stride has repeated, and some lane moves. One lane must
    /// repeat twice, because once happens by chance.
    pub fn lanes(&self) -> Option<usize> {
        (1..=MOST_LANES).take_while(|lanes| self.runs.len() >= (3 * lanes).max(4)).find(|&lanes| {
            (0..lanes.max(2)).all(|run| self.stride(run, lanes) == self.stride(run + lanes, lanes))
                && (0..lanes).any(|run| self.stride(run, lanes) != 0)
        })
    }
}

impl Prefetcher for Stride {
    fn observe(&mut self, page: u64, _missed: bool) {
        match self.runs.front_mut() {
            Some(run) if self.open && run.start.checked_add(run.len) == Some(page) => run.len += 1,
            _ => {
                self.runs.truncate(3 * MOST_LANES - 1);
                self.runs.push_front(Run { start: page, len: 1 });
            }
        }
        self.open = true;
    }

    fn predict(&mut self, ahead: &mut dyn Lookahead) {
        self.end_lease();
        let Some(lanes) = self.lanes() else { return };
        let turns = (1_i64..).flat_map(|round| (0..lanes).rev().map(move |lane| (round, lane)));
        let runs = turns.map_while(|(round, lane)| {
            let Run { start, len } = self.runs[lane];
            let offset = self.stride(lane, lanes).cast_signed().checked_mul(round)?;
            let start = start.checked_add_signed(offset)?;
            Some(start..start.checked_add(len)?)
        });
        expect_all(ahead, runs.flatten());
    }
}
