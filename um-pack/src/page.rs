//! Whole pages: their directory, and the planes of their tiles.

use std::fmt;

use crate::plane::{self, Form, PLANE_BYTES, Plane};
use crate::{GROUP_TILES, MAX_PAGE_BYTES, TILE_BYTES};

const MAGIC: [u8; 4] = *b"UMP\x01";
const HEADER_BYTES: usize = 16;
const GROUP_PLANES: usize = 4 * GROUP_TILES;
/// The most tiles that [`estimate`] looks at.
const SAMPLE_TILES: usize = 32;

/// The bytes are not a packed page of this version, or do not hold the range that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damaged;

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the packed page is damaged")
    }
}

impl std::error::Error for Damaged {}

/// Where a group's size and start are.
fn group_at(groups: usize, group: usize) -> usize {
    HEADER_BYTES + 2 * GROUP_PLANES * groups + 8 * group
}

/// The size of all that comes before the planes of a page of `plain_bytes`.
pub fn directory_bytes(plain_bytes: usize) -> usize {
    let groups = plain_bytes.div_ceil(GROUP_TILES * TILE_BYTES);
    group_at(groups, groups).next_multiple_of(16)
}

/// The most that a page of `plain_bytes` can take.
pub fn most_bytes(plain_bytes: usize) -> usize {
    directory_bytes(plain_bytes) + plain_bytes
}

fn tiles_in(plain: &[u8]) -> usize {
    let whole = plain.len().is_multiple_of(TILE_BYTES);
    assert!(
        whole && (1..=MAX_PAGE_BYTES).contains(&plain.len()),
        "no page has {} bytes",
        plain.len()
    );
    plain.len() / TILE_BYTES
}

fn split(tile: &[u8]) -> [Plane; 4] {
    let words: [u32; PLANE_BYTES] = bytemuck::pod_read_unaligned(tile);
    let mut planes = [[0; PLANE_BYTES]; 4];
    for (position, plane) in planes.iter_mut().enumerate() {
        for (byte, word) in plane.iter_mut().zip(&words) {
            *byte = (u32::from_le(*word).rotate_left(1) >> (8 * position)) as u8;
        }
    }
    planes
}

fn join(planes: &[Plane; 4], words: &mut [u32; PLANE_BYTES]) {
    for (n, word) in words.iter_mut().enumerate() {
        let byte = |position: usize| u32::from(planes[position][n]) << (8 * position);
        *word = (byte(0) | byte(1) | byte(2) | byte(3)).rotate_right(1).to_le();
    }
}

fn put(packed: &mut [u8], at: usize, numbers: [usize; 2]) {
    packed[at..at + 8].copy_from_slice(numbers.map(|n| (n as u32).to_le_bytes()).as_flattened());
}

fn get<const N: usize>(packed: &[u8], at: usize) -> Option<[u8; N]> {
    packed.get(at..)?.first_chunk().copied()
}

/// Packs a page.
///
/// # Panics
///
/// Unless `plain` is one or more whole tiles, and at most [`MAX_PAGE_BYTES`]. So does [`estimate`].
pub fn pack(plain: &[u8]) -> Vec<u8> {
    let tiles = tiles_in(plain);
    let groups = tiles.div_ceil(GROUP_TILES);
    let mut packed = Vec::with_capacity(most_bytes(plain.len()));
    packed.resize(directory_bytes(plain.len()), 0);
    let mut entry = HEADER_BYTES;
    for (group, bytes) in plain.chunks(GROUP_TILES * TILE_BYTES).enumerate() {
        let start = packed.len();
        for tile in bytes.chunks_exact(TILE_BYTES) {
            for (position, plane) in split(tile).iter().enumerate() {
                let form = plane::choose(plane, position);
                packed[entry..entry + 2].copy_from_slice(&form.0.to_le_bytes());
                entry += 2;
                plane::write(plane, form, &mut packed);
            }
        }
        let size = packed.len() - start;
        put(&mut packed, group_at(groups, group), [size, start]);
    }
    let size = packed.len();
    packed[..4].copy_from_slice(&MAGIC);
    put(&mut packed, 4, [tiles, size]);
    packed
}

/// About what [`pack`] would make of a page, from a few tiles spread over it.
pub fn estimate(plain: &[u8]) -> usize {
    let tiles = tiles_in(plain);
    let count = tiles.min(SAMPLE_TILES);
    let size = |n: usize| -> usize {
        let planes = split(&plain[n * tiles / count * TILE_BYTES..][..TILE_BYTES]);
        (0..4).map(|position| plane::choose(&planes[position], position).bytes()).sum()
    };
    directory_bytes(plain.len()) + (0..count).map(size).sum::<usize>() * tiles / count
}

/// Fills `out` with the page's bytes from `offset` on. Bytes after the packed page are ignored.
pub fn unpack(packed: &[u8], offset: usize, out: &mut [u8]) -> Result<(), Damaged> {
    read_range(packed, offset, out).ok_or(Damaged)
}

fn read_range(packed: &[u8], mut offset: usize, mut out: &mut [u8]) -> Option<()> {
    let tiles = u32::from_le_bytes(get(packed, 4)?) as usize;
    if get(packed, 0)? != MAGIC || offset.checked_add(out.len())?.div_ceil(TILE_BYTES) > tiles {
        return None;
    }
    let groups = tiles.div_ceil(GROUP_TILES);
    let form =
        |plane: usize| Some(Form(u16::from_le_bytes(get(packed, HEADER_BYTES + 2 * plane)?)));
    let (mut planes, mut words) = ([[0; PLANE_BYTES]; 4], [0; PLANE_BYTES]);
    while !out.is_empty() {
        let (tile, within) = (offset / TILE_BYTES, offset % TILE_BYTES);
        let group = tile / GROUP_TILES;
        let mut at = u32::from_le_bytes(get(packed, group_at(groups, group) + 4)?) as usize;
        for index in group * GROUP_PLANES..4 * tile + 4 {
            let form = form(index)?;
            if let Some(position) = index.checked_sub(4 * tile) {
                plane::read(packed.get(at..at + form.bytes())?, form, &mut planes[position])?;
            }
            at += form.bytes();
        }
        join(&planes, &mut words);
        let part = out.split_off_mut(..out.len().min(TILE_BYTES - within))?;
        part.copy_from_slice(&bytemuck::bytes_of(&words)[within..][..part.len()]);
        offset += part.len();
    }
    Some(())
}
