//! Copies between managed items and ordinary host memory, through views.

use std::ops::Range;

use bytemuck::Pod;

use super::slice::ManagedSlice;
use crate::backend::Home;
use crate::{Device, Error, ErrorKind, Residence, Result};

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
        match self.read(..).map(|view| out.copy_from_slice(&view)) {
            // One page at a time always has room.
            Err(error) if matches!(error.kind(), ErrorKind::OutOfHostMemory | ErrorKind::Io) => {
                let bytes = ManagedSlice::<u8>::new(self.allocation.clone(), self.span);
                let out = bytemuck::cast_slice_mut(out);
                bytes.pages().try_for_each(|page| {
                    bytes.read(page.clone()).map(|view| out[page].copy_from_slice(&view))
                })
            }
            other => other,
        }
    }

    /// Replaces the items with those of a slice of the same length.
    pub fn copy_from_slice(&mut self, items: &[T]) -> Result<()> {
        check_lengths(self.len(), items.len())?;
        self.replace(|range, out| out.copy_from_slice(&items[range]))
    }

    /// Sets every item to `value`. Filling with zeros frees the pages instead of writing them.
    pub fn fill(&mut self, value: T) -> Result<()> {
        if bytemuck::bytes_of(&value).iter().all(|byte| *byte == 0) {
            return self.discard(..);
        }
        self.replace(|_, out| out.fill(value))
    }

    /// The items that start in each page.
    fn pages(&self) -> impl Iterator<Item = Range<usize>> + use<T> {
        let start = self.span.start;
        let index = move |at: u64| ((at - start) as usize).div_ceil(size_of::<T>());
        self.span
            .split(self.manager().page_size())
            .map(move |page| index(page.start)..index(page.end))
    }

    /// Sets every item through one view. With a disk below the host it goes a page at a time, so
    /// that any size fits; a failure then leaves the earlier pages set.
    fn replace(&mut self, mut set: impl FnMut(Range<usize>, &mut [T])) -> Result<()> {
        if self.is_empty() || !self.has_disk() {
            let all = 0..self.len();
            return self.overwrite(..).map(|mut view| set(all, &mut view));
        }
        self.pages()
            .try_for_each(|page| self.overwrite(page.clone()).map(|mut view| set(page, &mut view)))
    }

    /// Copies `source` to the start of these items, which are zero. Untouched pages stay so.
    pub(super) fn copy_touched_from(&mut self, source: &Self) -> Result<()> {
        for piece in pieces::<T>(0..source.len()) {
            let from = source.slice(piece.clone())?;
            let touched =
                from.residency(Device(0))?.iter().any(|page| *page != Residence::Untouched);
            if touched {
                let mut copied = Ok(());
                self.slice_mut(piece)?.replace(|range, out| {
                    copied = copied.clone().and_then(|()| from.slice(range)?.copy_to_slice(out));
                })?;
                copied?;
            }
        }
        Ok(())
    }
}
