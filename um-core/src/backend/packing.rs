//! What a back end provides for packed pages, in the format of the `um-pack` crate.
//!
//! Packed bytes lie on *shelves*: the pages of one region, [`RegionId::SHELVES`], each of which is a
//! frame mapped in the first device's window or a committed host page. Only that device packs.

use smallvec::SmallVec;

use super::{Fence, RegionId, Span, Step, Stream};
use crate::{Error, Location, Result};

/// At most this many sizes are awaited at once, so tickets that far apart may share a place.
pub const AWAITED_SIZES: u64 = 512;

impl RegionId {
    /// The region of the shelves, in a manager that packs. It holds no buffer.
    pub const SHELVES: Self = Self(Self::COUNT - 1);
}

/// The size of the region of the shelves.
pub fn shelves_bytes(page_bytes: u64) -> u64 {
    (page_bytes << 15).min(1 << 40)
}

/// Whether pages of this size can be packed.
pub fn can_pack(page_bytes: u64) -> bool {
    (um_pack::TILE_BYTES as u64..=um_pack::MAX_PAGE_BYTES as u64).contains(&page_bytes)
}

/// Some bytes of one shelf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The bytes.
    pub span: Span,
    /// Where the shelf is.
    pub at: Location,
}

/// The pieces of a packed page in order: at most [`um_pack::kernels::MAX_PIECES`], the first with
/// all of the directory.
pub type Pieces = SmallVec<[Piece; 4]>;

/// One unit of work on packed pages. Each comes after every earlier user of its
/// [`spans`](Self::spans).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PackStep {
    /// Estimates the packed size of a page in its frame.
    Sample {
        /// The whole page.
        page: Span,
        /// Names the estimate.
        ticket: u64,
    },
    /// Packs a page in its frame.
    Pack {
        /// The whole page.
        page: Span,
        /// Enough room for any bytes.
        to: Pieces,
        /// Names the size that it comes to.
        ticket: u64,
    },
    /// Unpacks bytes of one page.
    Unpack {
        /// The bytes.
        span: Span,
        /// The packed page.
        from: Pieces,
        /// Where they are needed, as for a [`Step::Copy`].
        to: Location,
    },
    /// Copies each piece to another of the same size. All go in one direction.
    Move(SmallVec<[(Piece, Piece); 2]>),
}

impl PackStep {
    /// The bytes that it reads or writes.
    pub fn spans(&self) -> SmallVec<[Span; 8]> {
        match self {
            Self::Sample { page, .. } => [*page].into_iter().collect(),
            Self::Pack { page: span, to: pieces, .. } | Self::Unpack { span, from: pieces, .. } => {
                pieces.iter().map(|piece| piece.span).chain([*span]).collect()
            }
            Self::Move(pairs) => pairs.iter().flat_map(|(from, to)| [from.span, to.span]).collect(),
        }
    }

    /// The bytes on the host among them.
    pub fn host_spans(&self) -> SmallVec<[Span; 4]> {
        let pieces: SmallVec<[Piece; 8]> = match *self {
            Self::Sample { .. } => SmallVec::new(),
            Self::Pack { ref to, .. } => SmallVec::from_slice(to),
            Self::Unpack { span, ref from, to } => {
                from.iter().copied().chain([Piece { span, at: to }]).collect()
            }
            Self::Move(ref pairs) => pairs.iter().flat_map(|&(from, to)| [from, to]).collect(),
        };
        pieces.iter().filter(|piece| piece.at == Location::Host).map(|piece| piece.span).collect()
    }

    /// The name of the size that it finds.
    pub fn ticket(&self) -> Option<u64> {
        match *self {
            Self::Sample { ticket, .. } | Self::Pack { ticket, .. } => Some(ticket),
            Self::Unpack { .. } | Self::Move(_) => None,
        }
    }
}

impl From<PackStep> for Step {
    fn from(step: PackStep) -> Self {
        Self::Packing(Box::new(step))
    }
}

/// A back end's codec.
pub trait Packer: Send + Sync {
    /// Starts a step, as [`Backend::execute`](super::Backend::execute) does.
    fn execute(&self, step: &PackStep, after: &[Fence]) -> Result<Option<Fence>>;

    /// How many steps [`unpack_on`](Self::unpack_on) takes at once for this stream, or 0.
    fn most_on(&self, _stream: &Stream) -> usize {
        0
    }

    /// Queues unpackings into frames on a stream of the program's. After an error none is queued.
    ///
    /// # Safety
    ///
    /// The steps are the engine's next, no more than `most_on` allows, and the stream has waited for their earlier users.
    unsafe fn unpack_on(&self, _stream: &Stream, _steps: &[PackStep]) -> Result<()> {
        Err(Error::invalid("this back end unpacks only on its own streams"))
    }

    /// The size that a step found. Its fence has passed.
    fn size(&self, ticket: u64) -> u64;
}
