//! One plane of a tile: choosing its form, writing it and reading it.

use std::array;

pub(crate) const PLANE_BYTES: usize = 1024;
const LANES: usize = 32;
/// A lane's words, and so the rows of a plane.
const ROWS: usize = 8;
const ROW_BYTES: usize = 4 * LANES;
/// The rows from which the base is chosen.
const SAMPLE_ROWS: usize = 2;
/// The lowest bit of each byte.
const ONES: u32 = 0x0101_0101;
const NARROW: usize = 3;
const WIDE: usize = 6;
/// How far above a typical large byte the window of 6-bit codes ends: 8 to a power of two in fp16.
const WIDE_HEADROOM: u32 = 10;

pub(crate) type Plane = [u8; PLANE_BYTES];

/// A plane's entry in the directory.
#[derive(Clone, Copy)]
pub(crate) struct Form(pub u16);

impl Form {
    fn new(base: u8, bytes: usize, width: usize) -> Self {
        Self(u16::from(base) | ((bytes / 16) as u16) << 8 | u16::from(width == WIDE) << 15)
    }

    pub fn bytes(self) -> usize {
        usize::from(self.0 >> 8 & 127) * 16
    }

    fn base(self) -> u8 {
        self.0 as u8
    }

    fn width(self) -> usize {
        if self.0 >> 15 == 1 { WIDE } else { NARROW }
    }
}

/// The byte's code, or 0 if it escapes.
fn code(byte: u8, base: u8, width: usize) -> u8 {
    let code = byte.wrapping_sub(base);
    if code < 1 << width { code } else { 0 }
}

fn escapes(bytes: &[u8], base: u8, width: usize) -> usize {
    bytes.iter().map(|byte| u16::from(code(*byte, base, width) == 0)).sum::<u16>().into()
}

/// The base whose codes reach up to `top`.
fn base_below(top: u32, width: usize) -> u8 {
    top.min(255).saturating_sub((1 << width) - 1) as u8
}

/// The median of the lanes' largest bytes that are not zero, which outliers do not move.
fn typical_top(sample: &[u8]) -> u32 {
    let largest: [u8; LANES] = array::from_fn(|lane| {
        let own = sample.chunks_exact(ROW_BYTES).flat_map(|row| &row[4 * lane..][..4]);
        own.fold(0, |most, byte| most.max(*byte))
    });
    let reach = |top: u8| largest.iter().map(|byte| u8::from(*byte >= top)).sum::<u8>();
    let half = reach(1) / 2;
    let raise = |top: u8, bit: u8| if reach(top | bit) > half { top | bit } else { top };
    (0..8).map(|n| 128 >> n).fold(0, raise).into()
}

/// The form for plane `position` of a tile.
pub(crate) fn choose(plane: &Plane, position: usize) -> Form {
    if plane[1..] == plane[..PLANE_BYTES - 1] {
        return Form::new(plane[0], 0, NARROW);
    }
    let mut best = Form::new(0, PLANE_BYTES, NARROW);
    if position.is_multiple_of(2) {
        return best;
    }
    let sample = &plane[..SAMPLE_ROWS * ROW_BYTES];
    let top = typical_top(sample);
    let windows = [1, 0, 2].map(|headroom| base_below(top + headroom, NARROW));
    let narrow = windows.into_iter().min_by_key(|base| escapes(sample, *base, NARROW));
    let wide = base_below(top + WIDE_HEADROOM, WIDE);
    for (base, width) in [(narrow.expect("there are three"), NARROW), (wide, WIDE)] {
        if width * ROW_BYTES < best.bytes() {
            let bytes = width * ROW_BYTES + escapes(plane, base, width).next_multiple_of(16);
            if bytes < best.bytes() {
                best = Form::new(base, bytes, width);
            }
        }
    }
    best
}

/// For a plane that is stored as it is: where each word of the stored bytes lies in the plane.
fn raw_order() -> impl Iterator<Item = usize> {
    (0..ROWS * LANES).map(|n| (n / 128 * 4 + n % 4) * ROW_BYTES + n / 4 % LANES * 4)
}

/// Calls `visit` with the place of each byte whose code is 0, in the order that they are stored.
fn for_each_escape(bits: &[[u32; LANES]], mut visit: impl FnMut(usize)) {
    for lane in 0..LANES {
        let escaped = !bits.iter().fold(0, |any, bit| any | bit[lane]);
        for row in (0..ROWS).take_while(|_| escaped != 0) {
            let mut left = escaped >> row & ONES;
            while left != 0 {
                visit(row * ROW_BYTES + 4 * lane + left.trailing_zeros() as usize / 8);
                left &= left - 1;
            }
        }
    }
}

fn words(row: &[u8]) -> [u32; LANES] {
    bytemuck::pod_read_unaligned::<[u32; LANES]>(row).map(u32::from_le)
}

pub(crate) fn write(plane: &Plane, form: Form, out: &mut Vec<u8>) {
    let end = out.len() + form.bytes();
    match form.bytes() {
        0 => {}
        PLANE_BYTES => raw_order().for_each(|at| out.extend(&plane[at..at + 4])),
        _ => {
            let codes = plane.map(|byte| code(byte, form.base(), form.width()));
            let bits = &mut [[0; LANES]; WIDE][..form.width()];
            for (row, codes) in codes.chunks_exact(ROW_BYTES).map(words).enumerate() {
                for (b, bit) in bits.iter_mut().enumerate() {
                    *bit = array::from_fn(|lane| bit[lane] | (codes[lane] >> b & ONES) << row);
                }
            }
            out.extend(bits.as_flattened().iter().flat_map(|word| word.to_le_bytes()));
            for_each_escape(bits, |at| out.push(plane[at]));
            out.resize(end, 0);
        }
    }
}

/// Reads a plane from its `stored` bytes, or gives `None` if they are too few.
pub(crate) fn read(stored: &[u8], form: Form, plane: &mut Plane) -> Option<()> {
    match form.bytes() {
        0 => plane.fill(form.base()),
        PLANE_BYTES => {
            for (at, word) in raw_order().zip(stored.chunks_exact(4)) {
                plane[at..at + 4].copy_from_slice(word);
            }
        }
        _ => {
            let (codes, escaped) = stored.split_at_checked(form.width() * ROW_BYTES)?;
            let bits = &mut [[0; LANES]; WIDE][..form.width()];
            bits.iter_mut().zip(codes.chunks_exact(ROW_BYTES)).for_each(|(b, row)| *b = words(row));
            for (row, bytes) in plane.chunks_exact_mut(ROW_BYTES).enumerate() {
                let mut sums = [u32::from(form.base()) * ONES; LANES];
                for (b, bit) in bits.iter().enumerate() {
                    sums = array::from_fn(|n| sums[n].wrapping_add((bit[n] >> row & ONES) << b));
                }
                bytes.copy_from_slice(sums.map(u32::to_le_bytes).as_flattened());
            }
            let mut taken = 0;
            for_each_escape(bits, |at| {
                plane[at] = escaped.get(taken).copied().unwrap_or(0);
                taken += 1;
            });
            return (taken <= escaped.len()).then_some(());
        }
    }
    Some(())
}
