//! Copies between managed items and ordinary host memory, through views.

use std::ops::Range;

use bytemuck::Pod;

use super::slice::ManagedSlice;
use crate::backend::Home;
use crate::{Device, Error, Residence, Result};

/// Long copies go in pieces of this size, so that a piece is still cached when it is copied.
const PIECE_BYTES: usize = 4 << 20;

pub(super) fn pieces<T>(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let step = (PIECE_BYTES / size_of::<T>()).max(1);
    range.clone().step_by(step).map(move |start| start..range.end.min(start + step))
}

pub(super) fn check_lengths(to: usize, from: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    Err(Error::invalid(format!("cannot copy {from} items into {to}; the lengths must be equal")))
}

impl<T: Pod> ManagedSlice<T> {
    /// Copies the items into a `Vec`.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut items = super::zeroed_vec(self.len())?;
        self.copy_to_slice(&mut items)?;
        Ok(items)
    }

    /// Copies the items into a slice of the same length.
    pub fn copy_to_slice(&self, out: &mut [T]) -> Result<()> {
        check_lengths(out.len(), self.len())?;
        if let Home::File(file) = &self.allocation.region.home {
            return file.read(self.span.offset(), bytemuck::cast_slice_mut(out));
        }
        self.read(..).map(|view| out.copy_from_slice(&view))
    }

    /// Replaces the items with those of a slice of the same length.
    pub fn copy_from_slice(&mut self, items: &[T]) -> Result<()> {
        check_lengths(self.len(), items.len())?;
        self.overwrite(..).map(|mut view| view.copy_from_slice(items))
    }

    /// Sets every item to `value`. Filling with zeros frees the pages instead of writing them.
    pub fn fill(&mut self, value: T) -> Result<()> {
        if bytemuck::bytes_of(&value).iter().all(|byte| *byte == 0) {
            return self.discard(..);
        }
        self.overwrite(..).map(|mut view| view.fill(value))
    }

    /// Copies `source` to the start of these items, which are zero. Untouched pages stay so.
    pub(super) fn copy_touched_from(&mut self, source: &Self) -> Result<()> {
        for piece in pieces::<T>(0..source.len()) {
            let from = source.slice(piece.clone())?;
            let touched =
                from.residency(Device(0))?.iter().any(|page| *page != Residence::Untouched);
            if touched {
                from.copy_to_slice(&mut self.overwrite(piece)?)?;
            }
        }
        Ok(())
    }
}
