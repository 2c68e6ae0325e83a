//! The element types of dataset files, and their conversion to `f64`, which is exact for all.

use std::fmt;

use half::{bf16, f16};

/// The type of a [`Dataset`](crate::Dataset)'s elements. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// An unsigned byte.
    U8,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// Converts the elements in `bytes`, at any alignment, until either slice ends.
    #[inline]
    pub fn widen(self, bytes: &[u8], out: &mut [f64]) {
        #[inline]
        fn each<const N: usize>(bytes: &[u8], out: &mut [f64], value: impl Fn([u8; N]) -> f64) {
            for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                *out = value(bytes);
            }
        }
        match self {
            Self::U8 => each(bytes, out, |[byte]| byte.into()),
            Self::F16 => each(bytes, out, |bytes| f16::from_le_bytes(bytes).into()),
            Self::Bf16 => each(bytes, out, |bytes| bf16::from_le_bytes(bytes).into()),
            Self::F32 => each(bytes, out, |bytes| f32::from_le_bytes(bytes).into()),
            Self::F64 => each(bytes, out, f64::from_le_bytes),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::U8 => "u8",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
        })
    }
}
