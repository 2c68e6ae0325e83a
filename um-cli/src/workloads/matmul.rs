//! `um run matmul`: the product of two square matrices of small integers, a tile at a time.
//!
//! Each tile is contiguous, and the matrices are padded with zeros to whole tiles. The checksum is
//! checked against one that the host gets from the factors' row and column sums.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use clap::value_parser;
use rayon::prelude::*;
use um::Result;

use super::generate::random;
use super::sweep::Sweep;
use crate::device::Device;
use crate::device::kernel::{Kernel, exclusive, shared};
use crate::harness::flags::Flags;
use crate::harness::{Origin, Outcome, Paged, Reach, Report, Session};

#[derive(clap::Args)]
pub struct Args {
    /// The side of the matrices [default: 1536]
    // Up to this limit an element of the product, at most 225 n, fits 32 bits.
    #[arg(short, long, value_parser = value_parser!(u64).range(1..=1 << 24))]
    n: Option<u64>,
}

#[derive(Clone, Copy)]
struct Tiling {
    n: u64,
    side: u64,
    across: u64,
}

impl Tiling {
    /// About eight tiles across, until a tile is large enough to keep a GPU busy.
    fn new(n: u64) -> Self {
        let side = (n / 8).next_power_of_two().clamp(64, 2048);
        Self { n, side, across: n.div_ceil(side) }
    }

    fn bytes(self) -> u64 {
        4 * (self.side * self.across).pow(2)
    }

    fn tile(self, row: u64, column: u64) -> Range<usize> {
        let bytes = 4 * self.side.pow(2) as usize;
        let start = (row * self.across + column) as usize * bytes;
        start..start + bytes
    }

    fn element(self, seed: u64, row: u64, column: u64) -> u64 {
        if row < self.n && column < self.n { random(seed, row * self.n + column) % 16 } else { 0 }
    }

    /// The element that is stored in word `index`.
    fn word(self, seed: u64, index: u64) -> u32 {
        let (tile, within) = (index / self.side.pow(2), index % self.side.pow(2));
        let row = tile / self.across * self.side + within / self.side;
        let column = tile % self.across * self.side + within % self.side;
        self.element(seed, row, column) as u32
    }
}

/// Queues the product of a tile of the first two matrices, to be added to a tile of the third.
fn multiply(
    device: &Device,
    matrices: [&mut Paged; 3],
    tiles: [Range<usize>; 3],
    side: u64,
) -> Result<()> {
    let launch = |addresses: [*const u8; 3]| {
        let [left, right, product] = addresses.map(|address| address as u64);
        // SAFETY: three tiles of this side, leased to the stream or at their unified addresses.
        unsafe { device.launch(Matmul { left, right, product, side }) }
    };
    if let Reach::Faults = matrices[0].reach {
        let at = |i: usize| {
            matrices[i].buffer.unified_ptr().map(|start| start.wrapping_add(tiles[i].start))
        };
        return launch([at(0)?, at(1)?, at(2)?].map(<*mut u8>::cast_const));
    }
    let ([left, right, product], [a, b, c]) = (matrices.map(|matrix| &mut matrix.buffer), tiles);
    let requests = (left.request(a), right.request(b), product.request_mut(c));
    let (a, b, mut c) = left.manager().lease(requests, device.stream())?;
    launch([a.as_ptr(), b.as_ptr(), c.as_mut_ptr()])
}

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    let tiling @ Tiling { n, side, across } = Tiling::new(args.n.unwrap_or(1536));
    let (left_seed, right_seed) = (flags.seed, flags.seed.wrapping_add(1));
    let mut session = Session::start(flags, 3 * tiling.bytes(), Origin::generated(args.n))?;
    let mut left = session.generate(tiling.bytes(), |index| tiling.word(left_seed, index))?;
    let mut right = session.generate(tiling.bytes(), |index| tiling.word(right_seed, index))?;
    let mut product = session.allocate(tiling.bytes())?;

    let through = |inner| {
        let column: u64 = (0..n).map(|row| tiling.element(left_seed, row, inner)).sum();
        let row: u64 = (0..n).map(|column| tiling.element(right_seed, inner, column)).sum();
        column * row
    };
    let expected = (0..n).into_par_iter().map(through).reduce(|| 0, u64::wrapping_add);

    let device = session.device.clone();
    let mut sum = Sweep::new(&device, 0)?;
    session.passes(across, |row| {
        for (column, inner) in (0..across.pow(2)).map(|step| (step / across, step % across)) {
            let tiles =
                [tiling.tile(row, inner), tiling.tile(inner, column), tiling.tile(row, column)];
            multiply(&device, [&mut left, &mut right, &mut product], tiles, side)?;
        }
        Ok(())
    })?;
    product.pass(&mut sum)?;
    session.finish(Outcome::checksum(sum.total()?, expected)?)
}

/// `product += left * right`, for square matrices in row order whose side is a multiple of 64.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Matmul {
    pub left: u64,
    pub right: u64,
    pub product: u64,
    pub side: u64,
}

impl Kernel for Matmul {
    const NAME: &'static str = "matmul";

    fn blocks(&self, _processors: u64) -> u64 {
        (self.side / 64).pow(2)
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        let (side, count) = (self.side as usize, self.side.pow(2));
        // SAFETY: the caller vouches for the fields.
        let (left, right, product): (&[u32], &[u32], &mut [u32]) = unsafe {
            (shared(self.left, count), shared(self.right, count), exclusive(self.product, count))
        };
        for (left, product) in left.chunks_exact(side).zip(product.chunks_exact_mut(side)) {
            for (&factor, right) in left.iter().zip(right.chunks_exact(side)) {
                for (product, &right) in product.iter_mut().zip(right) {
                    *product = product.wrapping_add(factor.wrapping_mul(right));
                }
            }
        }
    }
}
