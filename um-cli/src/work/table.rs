//! The layout of the rows that k-means and k-NN read, and the flaws that their kernels find there.

use std::ops::Range;

use um::{Dataset, Element, Error, Result};

use crate::device::{Device, Scratch};
use crate::generate::COLUMNS;
use crate::kernel::{Flaws, Rows};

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
