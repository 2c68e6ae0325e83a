//! Choosing the addresses of a program's blocks.
//!
//! The choice depends only on which blocks are live, so a step that ends as it began gets the same
//! addresses again. Blocks under half a page have a zone of their own, since one that lives long
//! would otherwise hold on to a page between two large ones. Large blocks are not padded to whole
//! pages: the padding would have to cross the link twice a step, and neighbours mostly leave together.

use super::Block;
use crate::backend::Span;
use crate::manager::FreeList;

/// Every block starts at a multiple of this, as textures need.
const ALIGNMENT: u64 = 512;

/// Hands out the offsets of a heap. It only keeps the books.
pub struct Allocator {
    page_bytes: u64,
    /// The zone of large blocks ends here, and that of small ones begins.
    border: u64,
    zones: [FreeList; 2],
}

impl Allocator {
    /// For a heap of `bytes`, a multiple of the page size.
    pub fn new(page_bytes: u64, bytes: u64) -> Self {
        let border = (bytes - bytes / 4).next_multiple_of(page_bytes);
        let mut zones = [FreeList::default(), FreeList::default()];
        zones[0].insert(Span { start: 0, end: border });
        zones[1].insert(Span { start: border, end: bytes });
        Self { page_bytes, border, zones }
    }

    /// A block of at least `bytes`, unless no stretch of addresses is long enough.
    pub fn take(&mut self, bytes: u64) -> Option<Block> {
        let bytes = bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let zone = usize::from(bytes < self.page_bytes / 2);
        let span = self.zones[zone].take(bytes).or_else(|| self.zones[1 - zone].take(bytes))?;
        Some(Block { offset: span.start, bytes })
    }

    /// Frees a live block.
    pub fn give_back(&mut self, block: Block) {
        let span = Span { start: block.offset, end: block.offset + block.bytes };
        let zone = &mut self.zones[usize::from(block.offset >= self.border)];
        zone.give_back(span, zone.vacancy(span));
    }
}
