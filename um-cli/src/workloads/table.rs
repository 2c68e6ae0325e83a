//! The layout of the rows that k-means and k-NN read, and the flaws that their kernels find there.
//! All their arithmetic is in `f64`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use um::{Dataset, Element, Error, Result};

use super::generate::COLUMNS;
use crate::device::kernel::{exclusive, shared};
use crate::device::{Device, Scratch};

/// The rows that a block takes at a time.
pub const TILE: u64 = 128;

/// In the order of their codes in `rows.cu`.
const ELEMENTS: [Element; 5] =
    [Element::U8, Element::F16, Element::Bf16, Element::F32, Element::F64];

pub fn check_k(k: u32, rows: u64) -> Result<()> {
    if u64::from(k) > rows {
        let message = format!("-k {k} is above the number of rows; the most it can be is {rows}");
        return Err(Error::invalid(message));
    }
    Ok(())
}

/// Reads centres or queries. A bad one would spoil the distance to every row, and hide the cause.
pub fn read_points(file: &Dataset, rows: Range<usize>) -> Result<Vec<f64>> {
    let values = file.read_rows(rows.clone())?;
    let Some(bad) = values.iter().position(|value| !value.powi(2).is_finite()) else {
        return Ok(values);
    };
    let (path, row) = (file.path().display(), rows.start + bad / file.columns());
    Err(Error::invalid(format!(
        "{path}: row {row} holds {:e}, whose square is not finite; remove or replace such values",
        values[bad]
    )))
}

pub struct Table {
    name: String,
    layout: Rows,
    flaws: Scratch<Flaws>,
}

impl Table {
    /// The size of a generated row.
    pub const GENERATED_ROW_BYTES: u64 = 4 * COLUMNS;

    pub fn of_file(device: &Device, file: &Dataset) -> Result<Self> {
        let name = file.path().display().to_string();
        Self::new(device, name, file.element(), file.columns() as u64, file.prefix_bytes() as u64)
    }

    pub fn generated(device: &Device) -> Result<Self> {
        Self::new(device, "the generated data".into(), Element::F32, COLUMNS, 0)
    }

    fn new(device: &Device, name: String, of: Element, columns: u64, prefix: u64) -> Result<Self> {
        let element = Rows::code(of)
            .ok_or_else(|| Error::invalid(format!("{name}: there is no kernel for {of} values")))?;
        let stride = prefix + columns * of.bytes() as u64;
        let found = Scratch::from_slice(device, &[Flaws::NONE])?;
        let flaws = found.address();
        let layout = Rows { bytes: 0, first: 0, count: 0, stride, prefix, columns, element, flaws };
        Ok(Self { name, layout, flaws: found })
    }

    pub fn columns(&self) -> usize {
        self.layout.columns as usize
    }

    pub fn row_bytes(&self) -> usize {
        self.layout.stride as usize
    }

    /// A kernel's view of a piece of the table, which lies at `address`.
    pub(super) fn rows(&self, address: u64, piece: Range<usize>) -> Rows {
        let (first, count) = (piece.start / self.row_bytes(), piece.len() / self.row_bytes());
        Rows { bytes: address, first: first as u64, count: count as u64, ..self.layout }
    }

    /// Waits for the kernels so far, and fails if they met a bad row.
    pub(super) fn check(&self) -> Result<()> {
        let Flaws { not_finite, wrong_prefix } = self.flaws.read()?[0];
        let Self { name, layout: Rows { columns, .. }, .. } = self;
        // Rows after one of another length are misread, so that is the flaw to name.
        if wrong_prefix != u64::MAX {
            return Err(Error::invalid(format!(
                "{name}: row {wrong_prefix} does not give its dimension as {columns}, like row 0; \
                 all rows must have the same dimension"
            )));
        } else if not_finite != u64::MAX {
            return Err(Error::invalid(format!(
                "{name}: row {not_finite} holds NaN, infinity or a value whose square overflows \
                 float64; remove or replace such values"
            )));
        }
        Ok(())
    }
}

/// The lowest number of a row with each flaw.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Flaws {
    pub not_finite: u64,
    pub wrong_prefix: u64,
}

impl Flaws {
    pub const NONE: Self = Self { not_finite: u64::MAX, wrong_prefix: u64::MAX };
}

/// `count` rows at `bytes`, laid out as in [`um::Dataset`], of which the first is row `first`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rows {
    pub bytes: u64,
    pub first: u64,
    pub count: u64,
    pub stride: u64,
    pub prefix: u64,
    pub columns: u64,
    pub element: u64,
    pub flaws: u64,
}

impl Rows {
    /// The value of the field `element`, if the kernels can read this type.
    pub fn code(element: Element) -> Option<u64> {
        ELEMENTS.iter().position(|&known| known == element).map(|code| code as u64)
    }

    /// Shows `visit` the index and values of each row. It answers whether they were finite.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::simulate`](crate::device::kernel::Kernel::simulate).
    #[inline(always)]
    pub(super) unsafe fn each(&self, mut visit: impl FnMut(usize, &[f64]) -> bool) {
        // SAFETY: the caller vouches for the fields.
        let (bytes, flaws): (&[u8], &mut Flaws) = unsafe {
            (shared(self.bytes, self.count * self.stride), &mut exclusive(self.flaws, 1)[0])
        };
        let mut values = vec![0.0; self.columns as usize];
        for (index, row) in bytes.chunks_exact(self.stride as usize).enumerate() {
            let number = self.first + index as u64;
            let (prefix, elements) = row.split_at(self.prefix as usize);
            if !prefix.is_empty() && prefix != (self.columns as u32).to_le_bytes() {
                flaws.wrong_prefix = flaws.wrong_prefix.min(number);
            }
            ELEMENTS[self.element as usize].widen(elements, &mut values);
            if !visit(index, &values) {
                flaws.not_finite = flaws.not_finite.min(number);
            }
        }
    }
}

/// Keeps several sums apart, since the compiler may not reorder one to vectorise it.
#[inline(always)]
pub fn squared_distance(a: &[f64], b: &[f64]) -> f64 {
    const LANES: usize = 8;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            let gap = a[lane] - b[lane];
            sums[lane] += gap * gap;
        }
    }
    let rest: f64 = a_rest.iter().zip(b_rest).map(|(a, b)| (a - b) * (a - b)).sum();
    let [a, b, c, d, e, f, g, h] = sums;
    ((a + e) + (c + g)) + ((b + f) + (d + h)) + rest
}
