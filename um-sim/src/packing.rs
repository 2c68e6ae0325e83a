//! The steps on packed pages, with the codec on the CPU.

use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use um_core::backend::packing::Piece;
use um_core::backend::{AWAITED_SIZES, Fence, PackStep, Packer, Span};
use um_core::{Device, Error, ErrorKind, Location, Result};

use crate::backend::Machine;
use crate::sys;

impl Machine {
    /// Calls `work` with bytes that lie in one page. A `racing` step first shuts kernels out of them.
    fn with_bytes<T>(
        &self,
        piece: Piece,
        racing: bool,
        work: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T> {
        let (region, bytes) = (self.region(piece.span)?, piece.span.len() as usize);
        let start = self.writable_alias(&region, piece.span, piece.at)?;
        if racing {
            self.close_windows(&region, piece.span, None)?;
        }
        if piece.at == Location::Host {
            sys::prepare(start as usize, bytes);
        }
        // SAFETY: the bytes stay mapped while we hold the region and the turn to execute, and the
        // engine lets nobody write them until the step is done.
        Ok(work(unsafe { slice::from_raw_parts_mut(start, bytes) }))
    }

    fn read_frame<T>(&self, page: Span, racing: bool, read: fn(&[u8]) -> T) -> Result<T> {
        self.with_bytes(Piece { span: page, at: Device(0).into() }, racing, |plain| read(plain))
    }

    fn gather(&self, pieces: impl IntoIterator<Item = Piece>) -> Result<Vec<u8>> {
        let mut packed = Vec::new();
        for piece in pieces {
            self.with_bytes(piece, false, |bytes| packed.extend_from_slice(bytes))?;
        }
        Ok(packed)
    }

    fn scatter(&self, mut packed: &[u8], pieces: impl IntoIterator<Item = Piece>) -> Result<()> {
        for mut piece in pieces {
            let (part, rest) = packed.split_at(packed.len().min(piece.span.len() as usize));
            piece.span.end = piece.span.start + part.len() as u64;
            if !part.is_empty() {
                self.with_bytes(piece, false, |bytes| bytes.copy_from_slice(part))?;
            }
            packed = rest;
        }
        Ok(())
    }
}

impl Packer for Machine {
    fn execute(&self, step: &PackStep, after: &[Fence]) -> Result<Option<Fence>> {
        let racing = self.progress.before_step(after)?;
        let store = |ticket, size| {
            self.sizes[(ticket % AWAITED_SIZES) as usize].store(size as u64, Relaxed)
        };
        match *step {
            PackStep::Sample { page, ticket } => {
                store(ticket, self.read_frame(page, racing, um_pack::estimate)?)
            }
            PackStep::Pack { page, ref to, ticket } => {
                let packed = self.read_frame(page, racing, um_pack::pack)?;
                self.scatter(&packed, to.iter().copied())?;
                store(ticket, packed.len());
            }
            PackStep::Unpack { span, ref from, to } => {
                let (packed, offset) =
                    (self.gather(from.iter().copied())?, span.offset() as usize % self.layout.page);
                self.with_bytes(Piece { span, at: to }, racing, |out| {
                    um_pack::unpack(&packed, offset, out)
                })?
                .map_err(|cause| {
                    Error::with_source(ErrorKind::Driver, "cannot unpack a page", cause)
                })?;
            }
            PackStep::Move(ref pairs) => {
                let packed = self.gather(pairs.iter().map(|(from, _)| *from))?;
                self.scatter(&packed, pairs.iter().map(|(_, to)| *to))?;
            }
        }
        Ok(None)
    }

    fn size(&self, ticket: u64) -> u64 {
        self.sizes[(ticket % AWAITED_SIZES) as usize].load(Relaxed)
    }
}
