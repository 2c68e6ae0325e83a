//! The lossless format of packed pages. This crate is internal to um, and may change in any release.
//!
//! The functions here and the [`kernels`] give the same bytes. Any bytes come back as they were;
//! those of floating-point numbers take less room, because their exponents cluster.
//!
//! # Format, version 1
//!
//! Numbers are little-endian. A page is cut into *tiles* of 1,024 words of 32 bits, and eight tiles
//! make a *group*. Each word is rotated left by one bit, which puts the exponent of an fp32 in
//! byte 3, and those of two bf16 or fp16 in bytes 1 and 3. The bytes at one position of a tile's
//! words make a *plane*. Each plane has a form of its own, so one page may hold several types.
//!
//! | Part | Content |
//! | --- | --- |
//! | Header | `UMP` and the version as a byte; then, as `u32`, the number of tiles, the whole size, and 0 |
//! | Entries | 32 `u16` for each group, one for each plane: its *base* in bits 0 to 7, its size over 16 in bits 8 to 14, and bit 15 for 6-bit codes. Missing tiles have zeros |
//! | Groups | Two `u32` for each group: the size of its planes, and where they start. Zeros fill up to a multiple of 16 bytes |
//! | Planes | In order |
//!
//! A plane is laid out for the 32 lanes of a warp: its byte `128 j + 4 lane + k` is the lane's
//! byte `(j, k)`.
//!
//! | Size | Form |
//! | --- | --- |
//! | 0 | Every byte is the base |
//! | 1,024 | The bytes as they are: those with `j < 4` by lane, `j` and `k`, then the others |
//! | Other | A code of 3 or 6 bits for each byte: the byte less the base, or 0 for an *escape*. Bit `b` of the code is bit `8 k + j` of word `32 b + lane`. The escaped bytes follow, by lane, `j` and `k`, and zeros up to a multiple of 16 |

#![forbid(unsafe_code)]

pub mod kernels;
mod page;
mod plane;
pub mod samples;

pub use page::{Damaged, directory_bytes, estimate, most_bytes, pack, unpack};

/// A page is a whole number of tiles of this size.
pub const TILE_BYTES: usize = 4096;
/// The largest page. The kernels' work on the group table grows with the square of the size.
pub const MAX_PAGE_BYTES: usize = 128 << 20;
/// The tiles of a group.
const GROUP_TILES: usize = 8;
