//! The element types of dataset files, and their conversion to `f64`.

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
    /// A signed byte.
    I8,
    /// An unsigned integer of 16 bits.
    U16,
    /// A signed integer of 16 bits.
    I16,
    /// An unsigned integer of 32 bits.
    U32,
    /// A signed integer of 32 bits.
    I32,
    /// An unsigned integer of 64 bits.
    U64,
    /// A signed integer of 64 bits.
    I64,
    /// A byte that is 0 or 1.
    Bool,
    /// Two `f32`: a real part and an imaginary one.
    Complex64,
    /// Two `f64`: a real part and an imaginary one.
    Complex128,
}

/// A type with its name, its size, and its names in `.npy` and `.safetensors` files.
type Known = (Element, &'static str, usize, Option<&'static str>, Option<&'static str>);

const TYPES: [Known; 15] = [
    (Element::U8, "u8", 1, Some("u1"), Some("U8")),
    (Element::F16, "f16", 2, Some("f2"), Some("F16")),
    (Element::Bf16, "bf16", 2, None, Some("BF16")),
    (Element::F32, "f32", 4, Some("f4"), Some("F32")),
    (Element::F64, "f64", 8, Some("f8"), Some("F64")),
    (Element::I8, "i8", 1, Some("i1"), Some("I8")),
    (Element::U16, "u16", 2, Some("u2"), Some("U16")),
    (Element::I16, "i16", 2, Some("i2"), Some("I16")),
    (Element::U32, "u32", 4, Some("u4"), Some("U32")),
    (Element::I32, "i32", 4, Some("i4"), Some("I32")),
    (Element::U64, "u64", 8, Some("u8"), Some("U64")),
    (Element::I64, "i64", 8, Some("i8"), Some("I64")),
    (Element::Bool, "bool", 1, Some("b1"), Some("BOOL")),
    (Element::Complex64, "complex64", 8, Some("c8"), Some("C64")),
    (Element::Complex128, "complex128", 16, Some("c16"), None),
];

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        TYPES[self as usize].2
    }

    /// NumPy's code for it, without the byte order.
    #[doc(hidden)]
    pub fn numpy_code(self) -> Option<&'static str> {
        TYPES[self as usize].3
    }

    pub(super) fn of_numpy(code: &str) -> Option<Self> {
        TYPES.iter().find(|known| known.3 == Some(code)).map(|known| known.0)
    }

    pub(super) fn of_safetensors(name: &str) -> Option<Self> {
        TYPES.iter().find(|known| known.4 == Some(name)).map(|known| known.0)
    }

    /// Converts the elements in `bytes`, at any alignment, until either slice ends. That is exact,
    /// except that integers past 2^53 are rounded. Complex numbers become NaN.
    #[inline]
    pub fn widen(self, bytes: &[u8], out: &mut [f64]) {
        #[inline]
        fn each<const N: usize>(bytes: &[u8], out: &mut [f64], value: impl Fn([u8; N]) -> f64) {
            for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                *out = value(bytes);
            }
        }
        match self {
            Self::U8 | Self::Bool => each(bytes, out, |[byte]| byte.into()),
            Self::F16 => each(bytes, out, |bytes| f16::from_le_bytes(bytes).into()),
            Self::Bf16 => each(bytes, out, |bytes| bf16::from_le_bytes(bytes).into()),
            Self::F32 => each(bytes, out, |bytes| f32::from_le_bytes(bytes).into()),
            Self::F64 => each(bytes, out, f64::from_le_bytes),
            Self::I8 => each(bytes, out, |bytes| i8::from_le_bytes(bytes).into()),
            Self::U16 => each(bytes, out, |bytes| u16::from_le_bytes(bytes).into()),
            Self::I16 => each(bytes, out, |bytes| i16::from_le_bytes(bytes).into()),
            Self::U32 => each(bytes, out, |bytes| u32::from_le_bytes(bytes).into()),
            Self::I32 => each(bytes, out, |bytes| i32::from_le_bytes(bytes).into()),
            Self::U64 => each(bytes, out, |bytes| u64::from_le_bytes(bytes) as f64),
            Self::I64 => each(bytes, out, |bytes| i64::from_le_bytes(bytes) as f64),
            Self::Complex64 => each::<8>(bytes, out, |_| f64::NAN),
            Self::Complex128 => each::<16>(bytes, out, |_| f64::NAN),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(TYPES[*self as usize].1)
    }
}

#[test]
fn the_table_is_in_the_order_of_the_variants() {
    assert!(TYPES.iter().enumerate().all(|(index, known)| known.0 as usize == index));
}
