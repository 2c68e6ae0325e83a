//! Generated data. Each word is a function of the seed and its position alone, so any thread can
//! make any part. `docs/cli.md` gives these formulas, and checksums depend on them.

use rayon::prelude::*;

/// The columns of a generated table, all `f32`.
pub const COLUMNS: u64 = 32;
const BLOBS: u64 = 16;

/// Output `index` of the SplitMix64 generator.
#[inline]
pub fn random(seed: u64, index: u64) -> u64 {
    let mut z = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Word `index` of a table of points in blobs. Values are multiples of 1/256, so their sums are
/// exact in `f64`, whatever the order.
#[inline]
pub fn blob_word(seed: u64, index: u64) -> u32 {
    let blob = random(seed.wrapping_add(1), index / COLUMNS) % BLOBS;
    let corner = random(seed.wrapping_add(2), blob * COLUMNS + index % COLUMNS) % 16;
    (corner as f32 + (random(seed, index) % 4096) as f32 / 256.0).to_bits()
}

/// Pick `index` among `rows` rows, where row r has a weight of about (r + 1)^-alpha: the inverse
/// of the continuous power law's distribution function.
pub fn zipf_pick(seed: u64, index: u64, rows: u64, alpha: f64) -> u64 {
    let uniform = (random(seed, index) >> 11) as f64 / (1u64 << 53) as f64;
    let (span, power) = (((rows + 1) as f64).ln(), 1.0 - alpha);
    let log = match power {
        0.0 => uniform * span,
        _ => (uniform * (power * span).exp_m1()).ln_1p() / power,
    };
    (log.exp() as u64).clamp(1, rows) - 1
}

/// The sum of `count` consecutive words from `first` on, each modulo 2^32; itself modulo 2^64.
pub fn sum_of_words(first: u64, count: u64) -> u64 {
    let below = |end: u128| {
        let triangle = |n: u128| n * n.saturating_sub(1) / 2;
        (end >> 32) * triangle(1 << 32) + triangle(end % (1 << 32))
    };
    (below(u128::from(first) + u128::from(count)) - below(first.into())) as u64
}

/// Fills `bytes` with `word(first)` and the words after it, on every core, and returns their sum.
pub fn fill(bytes: &mut [u8], first: u64, word: &(impl Fn(u64) -> u32 + Sync)) -> u64 {
    // A huge page, so that no two threads wait for the same one to be cleared.
    const PIECE: usize = 2 << 20;
    let sums = bytes.par_chunks_mut(PIECE).enumerate().map(|(piece, bytes)| {
        let first = first + (piece * PIECE / 4) as u64;
        let mut sum = 0;
        for (at, out) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            let word = word(first + at as u64);
            *out = word.to_le_bytes();
            sum += u64::from(word);
        }
        sum
    });
    sums.reduce(|| 0, u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_is_splitmix64() {
        assert_eq!([random(0, 0), random(0, 1)], [0xE220_A839_7B1D_CDAF, 0x6E78_9E6A_A1B9_65F4]);
    }

    #[test]
    fn the_closed_form_holds_where_words_wrap() {
        for first in [0, 5, (1 << 32) - 3, (7 << 32) - 1] {
            let plain: u64 = (first..first + 10).map(|word| word % (1 << 32)).sum();
            assert_eq!(sum_of_words(first, 10), plain);
        }
        assert_eq!(sum_of_words(9, 2 << 32), (1 << 32) * ((1 << 32) - 1));
    }

    #[test]
    fn picks_follow_their_power_law() {
        let share_of_first_tenth = |alpha| {
            let picks: Vec<_> = (0..20_000).map(|i| zipf_pick(7, i, 1000, alpha)).collect();
            assert!(picks.iter().all(|&row| row < 1000));
            picks.iter().filter(|&&row| row < 100).count() as f64 / 20_000.0
        };
        for (alpha, share) in [(0.0, 0.1), (0.5, 0.295), (1.0, 0.668), (2.0, 0.991), (1e300, 1.0)] {
            assert!((share_of_first_tenth(alpha) - share).abs() < 0.01, "alpha {alpha}");
        }
    }
}
