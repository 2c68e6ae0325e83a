//! The layout of the rows that k-means and k-NN read, and the flaws that their kernels find there.
//! All their arithmetic is in `f64`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use clap::ValueEnum;
use um::{Dataset, Element, Error, Result};

use super::generate::COLUMNS;
use crate::device::kernel::{exclusive, shared};
use crate::device::{Device, Scratch};

/// The rows that a block takes at a time.
pub const TILE: u64 = 128;

/// In the order of their codes in `rows.cu`.
const ELEMENTS: [Element; 13] = {
    use Element::*;
    [U8, F16, Bf16, F32, F64, I8, U16, I16, U32, I32, U64, I64, Bool]
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Metric {
    /// The sum of squared differences
    #[value(alias = "euclidean")]
    L2,
    /// 1 less the cosine of the angle
    Cosine,
}

impl Metric {
    /// Makes centres or queries what the kernels expect.
    pub fn prepare(self, points: &mut [f64], columns: usize) {
        for point in points.chunks_exact_mut(columns).filter(|_| self == Self::Cosine) {
            // Dividing by the largest value first keeps the sum of squares finite.
            let largest = point.iter().fold(f64::MIN_POSITIVE, |most, value| most.max(value.abs()));
            point.iter_mut().for_each(|value| *value /= largest);
            let scale = unit_scale(point);
            point.iter_mut().for_each(|value| *value *= scale);
        }
    }
}

/// The file that holds a row, and the row's number there.
fn place_of(file: &Dataset, row: usize) -> String {
    let (path, rows) = file.shards().find(|(_, rows)| rows.contains(&row)).expect("it is a row");
    format!("{}: row {}", path.display(), row - rows.start)
}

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
    let row = place_of(file, rows.start + bad / file.columns());
    Err(Error::invalid(format!(
        "{row} holds {:e}, whose square is not finite; remove or replace such values",
        values[bad]
    )))
}

pub struct Table {
    file: Option<Dataset>,
    layout: Rows,
    flaws: Scratch<Flaws>,
}

impl Table {
    /// The size of a generated row.
    pub const GENERATED_ROW_BYTES: u64 = 4 * COLUMNS;

    pub fn of_file(device: &Device, file: &Dataset) -> Result<Self> {
        let (name, of) = (file.path().display(), file.element());
        let element = Rows::code(of)
            .ok_or_else(|| Error::invalid(format!("{name}: there is no kernel for {of} values")))?;
        let mut table = Self { file: Some(file.clone()), ..Self::generated(device)? };
        let [stride, prefix, columns] =
            [file.row_bytes(), file.prefix_bytes(), file.columns()].map(|count| count as u64);
        table.layout = Rows { stride, prefix, columns, element, ..table.layout };
        Ok(table)
    }

    pub fn generated(device: &Device) -> Result<Self> {
        let flaws = Scratch::from_slice(device, &[Flaws::NONE])?;
        let layout = Rows {
            stride: Self::GENERATED_ROW_BYTES,
            columns: COLUMNS,
            element: Rows::code(Element::F32).expect("the kernels read f32"),
            flaws: flaws.address(),
            ..Rows::zeroed()
        };
        Ok(Self { file: None, layout, flaws })
    }

    pub fn measured_by(self, metric: Metric) -> Self {
        Self { layout: Rows { cosine: (metric == Metric::Cosine).into(), ..self.layout }, ..self }
    }

    pub fn metric(&self) -> Metric {
        if self.layout.cosine == 0 { Metric::L2 } else { Metric::Cosine }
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
        let (columns, place) = (self.columns(), |row: u64| match &self.file {
            Some(file) => place_of(file, row as usize),
            None => format!("the generated row {row}"),
        });
        // Rows after one of another length are misread, so that is the flaw to name.
        if wrong_prefix != u64::MAX {
            return Err(Error::invalid(format!(
                "{} does not give its dimension as {columns}, like row 0; \
                 all rows must have the same dimension",
                place(wrong_prefix)
            )));
        } else if not_finite != u64::MAX {
            return Err(Error::invalid(format!(
                "{} holds NaN, infinity or a value whose square overflows \
                 float64; remove or replace such values",
                place(not_finite)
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
    /// 1 for the cosine distance, to points of the length 1 or 0.
    pub cosine: u64,
    pub flaws: u64,
}

impl Rows {
    /// The value of the field `element`, if the kernels can read this type.
    pub fn code(element: Element) -> Option<u64> {
        ELEMENTS.iter().position(|&known| known == element).map(|code| code as u64)
    }

    /// The distance from a row that [`each`](Self::each) has shown.
    #[inline(always)]
    pub(super) fn distance(&self, row: &[f64], point: &[f64]) -> f64 {
        if self.cosine == 0 {
            return sum_over(row, point, |a, b| (a - b) * (a - b));
        }
        // Unlike `max`, this keeps a NaN.
        (1.0 - sum_over(row, point, |a, b| a * b)).clamp(0.0, f64::INFINITY)
    }

    /// Shows `visit` the index and values of each row, for the cosine at the length 1. It answers
    /// whether they were finite.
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
            if self.cosine != 0 {
                let scale = unit_scale(&values);
                values.iter_mut().for_each(|value| *value *= scale);
            }
            if !visit(index, &values) {
                flaws.not_finite = flaws.not_finite.min(number);
            }
        }
    }
}

/// The factor that gives values the length 1: 0 for zeros, and NaN if their squares are not finite.
#[inline(always)]
fn unit_scale(values: &[f64]) -> f64 {
    match sum_over(values, values, |a, b| a * b) {
        0.0 => 0.0,
        squares if squares.is_finite() => 1.0 / squares.sqrt(),
        _ => f64::NAN,
    }
}

/// Keeps several sums apart, since the compiler may not reorder one to vectorise it.
#[inline(always)]
fn sum_over(a: &[f64], b: &[f64], term: impl Fn(f64, f64) -> f64) -> f64 {
    const LANES: usize = 8;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }
    let rest: f64 = a_rest.iter().zip(b_rest).map(|(a, b)| term(*a, *b)).sum();
    let [a, b, c, d, e, f, g, h] = sums;
    ((a + e) + (c + g)) + ((b + f) + (d + h)) + rest
}
