//! Kernels over 32-bit words, as in `kernels/words.cu`. All arithmetic wraps.

use bytemuck::{Pod, Zeroable};

use super::{Kernel, THREADS, exclusive, shared};

/// The blocks of these kernels that a multiprocessor runs at once, at the least.
const RESIDENT_BLOCKS: u64 = 4;

#[inline(always)]
fn sum_of(words: &[u32]) -> u64 {
    words.iter().fold(0, |sum, &word| sum.wrapping_add(word.into()))
}

/// Adds `count` words to the `u64` at `total`, and then `add` to each word unless it is 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sweep {
    pub words: u64,
    pub count: u64,
    pub add: u64,
    pub total: u64,
}

impl Kernel for Sweep {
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

/// Adds the words of each picked row to the `u64` at `total`. `rows` holds the `count` rows from
/// row `first` on, and picks of other rows are skipped.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Gather {
    pub rows: u64,
    pub first: u64,
    pub count: u64,
    pub picks: u64,
    pub pick_count: u64,
    pub total: u64,
}

impl Gather {
    pub const ROW_BYTES: u64 = 512;
}

impl Kernel for Gather {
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
