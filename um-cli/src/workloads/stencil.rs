//! `um run stencil`: red-black Gauss-Seidel on a square grid, in place, a band of rows at a time.
//!
//! In a band the black cells follow one row behind the red ones, so an iteration passes over the
//! grid once, and each band's lease reaches three rows back into the band before it.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use um::{Error, ErrorKind, ManagedSlice, Result};

use super::generate::random;
use crate::device::Device;
use crate::device::kernel::{Kernel, THREADS, exclusive};
use crate::harness::flags::{Flags, count, size, whole_rows};
use crate::harness::{Origin, Outcome, Paged, Report, Session};

#[derive(clap::Args)]
pub struct Args {
    /// The size of the grid [default: 32MiB]
    #[arg(long, value_parser = size)]
    size: Option<u64>,
    /// How many times to relax every cell
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = count::<u64>)]
    iters: u64,
}

/// The cells whose row and column add up to an even number, and the others.
const RED: usize = 0;
const BLACK: usize = 1;

#[derive(Clone, Copy)]
struct Grid {
    side: usize,
    seed: u64,
}

impl Grid {
    fn bytes(self, rows: Range<usize>) -> Range<usize> {
        4 * self.side * rows.start..4 * self.side * rows.end
    }

    fn first_value(self, cell: u64) -> f32 {
        (random(self.seed, cell) >> 40) as f32 / (1 << 24) as f32
    }

    /// Queues one iteration.
    fn relax(self, cells: &mut Paged, device: &Device) -> Result<()> {
        let (side, chunk) = (self.side, cells.chunk_bytes()?.max(4 * self.side));
        // The first row whose red cells, and the first whose black ones, are still to do.
        let mut next = [1, 1];
        for boundary in (1..).map(|index| chunk.saturating_mul(index)) {
            let end = (boundary / (4 * side)).min(side);
            let ends = [1, if end == side { 1 } else { 2 }].map(|lag| end.saturating_sub(lag));
            if ends[RED] > next[RED] {
                let top = next[BLACK] - 1;
                cells.writing(self.bytes(top..end), |address| {
                    for colour in [RED, BLACK] {
                        let rows = next[colour]..ends[colour];
                        let kernel = Relax {
                            cells: address + self.bytes(top..rows.start - 1).len() as u64,
                            rows: rows.len() as u64,
                            width: side as u64,
                            column: 1 + ((rows.start + 1 + colour) % 2) as u64,
                        };
                        // SAFETY: these rows, and one on each side, are among those being written.
                        unsafe { device.launch(kernel)? };
                    }
                    Ok(())
                })?;
                next = ends;
            }
            if end == side {
                break;
            }
        }
        Ok(())
    }

    /// The host's values of some rows. An iteration carries a value two rows, so it needs only the
    /// rows within that reach.
    fn expected(self, rows: Range<usize>, iters: usize) -> Vec<f32> {
        let (side, reach) = (self.side, iters.saturating_mul(2));
        let (top, end) = (rows.start.saturating_sub(reach), rows.end.saturating_add(reach));
        let all = (top * side) as u64..(end.min(side) * side) as u64;
        let mut cells: Vec<f32> = all.map(|cell| self.first_value(cell)).collect();
        for (step, left) in (0..reach).rev().enumerate() {
            let first = rows.start.saturating_sub(left).max(1);
            for row in first..rows.end.saturating_add(left).min(side - 1) {
                let (above, rest) = cells[(row - 1 - top) * side..].split_at_mut(side);
                let (here, below) = rest.split_at_mut(side);
                let mut at = 1 + (row + 1 + step) % 2;
                while at + 1 < side {
                    here[at] = ((above[at] + below[at]) + (here[at - 1] + here[at + 1])) * 0.25;
                    at += 2;
                }
            }
        }
        cells.truncate((rows.end - top) * side);
        cells.drain(..(rows.start - top) * side);
        cells
    }

    /// Compares every cell with the host's, and gives the sum of their bits.
    fn check(self, cells: &ManagedSlice<u8>, iters: usize) -> Result<u64> {
        let band = iters.saturating_mul(8).max(32);
        let check_band = |start: usize| {
            let rows = start..start.saturating_add(band).min(self.side);
            let expected = self.expected(rows.clone(), iters);
            let view = cells.read(self.bytes(rows))?;
            let (found, wanted): (&[u32], &[u32]) =
                (bytemuck::cast_slice(&view), bytemuck::cast_slice(&expected));
            let Some(at) = found.iter().zip(wanted).position(|(a, b)| a != b) else {
                return Ok(super::sweep::sum_of(found));
            };
            let (row, column) = (start + at / self.side, at % self.side);
            let (found, wanted) = (f32::from_bits(found[at]), expected[at]);
            let message =
                format!("wrong result: cell ({row}, {column}) is {found}, and should be {wanted}");
            Err(Error::new(ErrorKind::Kernel, message))
        };
        let sums = (0..self.side).into_par_iter().step_by(band).map(check_band);
        sums.try_reduce(|| 0, |a, b| Ok(a.wrapping_add(b)))
    }
}

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    let bytes = args.size.unwrap_or(32 << 20);
    // The least grid has one cell inside its border.
    whole_rows(bytes, 4 * 3 * 3)?;
    let grid = Grid { side: (bytes / 4).isqrt() as usize, seed: flags.seed };
    let bytes = grid.bytes(0..grid.side).len() as u64;
    let mut session = Session::start(flags, bytes, Origin::generated(args.size))?;
    let mut cells = session.generate(bytes, |cell| grid.first_value(cell).to_bits())?;
    let device = session.device.clone();
    session.passes(args.iters, |_| grid.relax(&mut cells, &device))?;
    session.finish_then(|| grid.check(&cells.buffer, args.iters as usize).map(Outcome::verified))
}

/// Sets every other cell of `rows` rows to the mean of its four neighbours, apart from each row's
/// ends. `cells` is the row before them, and the first of them starts at `column`, which is 1 or 2.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Relax {
    pub cells: u64,
    pub rows: u64,
    pub width: u64,
    pub column: u64,
}

impl Kernel for Relax {
    const NAME: &'static str = "stencil_relax";

    fn blocks(&self, _processors: u64) -> u64 {
        self.rows * self.width.div_ceil(8 * u64::from(THREADS))
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        let width = self.width as usize;
        // SAFETY: the caller vouches for the fields.
        let cells: &mut [f32] = unsafe { exclusive(self.cells, (self.rows + 2) * self.width) };
        for row in 0..self.rows as usize {
            let (start, skip) = ((row + 1) * width, (self.column as usize - 1 + row) % 2);
            for at in (start + 1 + skip..start + width - 1).step_by(2) {
                let vertical = cells[at - width] + cells[at + width];
                cells[at] = (vertical + (cells[at - 1] + cells[at + 1])) * 0.25;
            }
        }
    }
}
