//! Seeded data of the kinds that packing meets, for tests and benchmarks.

/// A kind of data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Normally distributed bf16, like a model's weights.
    Bf16,
    /// The same as fp16.
    Fp16,
    /// The same as fp32.
    Fp32,
    /// Random bytes, which do not pack.
    Random,
    /// Stretches of the other kinds, of constants, of small integers and of special values.
    Mixed,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 5] = [Self::Bf16, Self::Fp16, Self::Fp32, Self::Random, Self::Mixed];

    /// `bytes` of this kind. Equal seeds give equal bytes.
    pub fn generate(self, bytes: usize, seed: u64) -> Vec<u8> {
        let (mut random, mut data) = (SplitMix(seed), Vec::with_capacity(bytes + 8));
        while data.len() < bytes {
            match self {
                Self::Bf16 => data.extend(&random.weight().to_le_bytes()[2..]),
                Self::Fp16 => data.extend(cut_to_fp16(random.weight()).to_le_bytes()),
                Self::Fp32 => data.extend(random.weight().to_le_bytes()),
                Self::Random => data.extend(random.next().to_le_bytes()),
                Self::Mixed => data.extend(random.stretch()),
            }
        }
        data.truncate(bytes);
        data
    }
}

struct SplitMix(u64);

impl SplitMix {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    /// A normal value with a standard deviation of 0.02.
    fn weight(&mut self) -> f32 {
        let bits = self.next();
        let [radius, angle] =
            [bits >> 32, bits].map(|half| (half as u32 as f32 + 1.0) / 2f32.powi(32));
        0.02 * (-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * angle).cos()
    }

    fn stretch(&mut self) -> Vec<u8> {
        // NaNs with payloads, infinities, denormals, both zeros and the largest exponents.
        const SPECIAL: [u32; 8] =
            [0x7fc0_1234, 0xff80_0001, 0x7f80_7f80, 1, 0x8000_0000, 0, 0x7f7f_7eff, 0x0080_0100];
        let (words, seed) = (1 + self.next() as usize % 3000, self.next());
        let choice = self.next() % 9;
        let mut data = Kind::ALL[choice as usize % 4].generate(4 * words, seed);
        for word in data.chunks_exact_mut(4) {
            let draw = self.next();
            let other = match choice {
                4 if draw.is_multiple_of(4) => 0,
                5 => seed as u32,
                6 => draw as u32 % 70_000,
                7 => SPECIAL[draw as usize % 8],
                8 if draw.is_multiple_of(50) => SPECIAL[(draw >> 32) as usize % 8],
                _ => continue,
            };
            word.copy_from_slice(&other.to_le_bytes());
        }
        data
    }
}

/// Rounds a small value towards zero. Denormals are only roughly right.
fn cut_to_fp16(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits >> 16 & 0x8000 | (bits >> 13 & 0x3ffff).saturating_sub(112 << 10)) as u16
}
