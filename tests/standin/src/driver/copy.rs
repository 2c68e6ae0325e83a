//! Copies and memsets, with the driver's rules on which of them wait.
//!
//! Pageable memory is read during the call, and a copy into it is complete on return. Even the
//! synchronous calls return early where a real driver may: from pageable memory to a device,
//! between devices, and for a memset of anything but pinned memory.

use std::ops::Range;

use super::abi::In;
use super::queue::Work;
use super::space::{Agent, Kind, span};
use super::stream::{self, LEGACY};
use super::{Driver, Outcome, State};
use crate::Code;

/// The most bytes that a transfer holds at once.
const PIECE: u64 = 1 << 20;

pub(super) struct Transfer {
    device: usize,
    source: Source,
    to: Vec<Range<u64>>,
}

enum Source {
    /// The address of each row.
    Memory(Vec<u64>),
    Staged(Vec<Vec<u8>>),
    Pattern(Vec<u8>),
}

impl Transfer {
    pub fn fill(device: usize, range: Range<u64>, pattern: &[u8]) -> Self {
        Self { device, source: Source::Pattern(pattern.into()), to: vec![range] }
    }

    pub fn run(&self, state: &State) -> Result<(), String> {
        let agent = Agent::Engine(self.device);
        for (row, to) in self.to.iter().enumerate() {
            for at in to.clone().step_by(PIECE as usize) {
                let (offset, bytes) = (at - to.start, PIECE.min(to.end - at) as usize);
                let data = match &self.source {
                    Source::Staged(rows) => rows[row][offset as usize..][..bytes].to_vec(),
                    Source::Pattern(pattern) => pattern.repeat(bytes / pattern.len()),
                    Source::Memory(rows) => {
                        let mut data = vec![0; bytes];
                        state.load(rows[row] + offset, &mut data, agent)?;
                        data
                    }
                };
                state.store(at, &data, agent)?;
            }
        }
        Ok(())
    }
}

/// What a call says of a pointer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Host,
    Device,
    Any,
}

fn check(d: &mut Driver, range: Range<u64>, side: Side, device: usize, write: bool) -> Outcome {
    let on_device = d.memory.area(range.start).is_some_and(|area| d.memory.owner(area).is_some());
    let fits = match side {
        Side::Host => !on_device,
        Side::Device => !d.memory.is_pageable(range.start),
        Side::Any => true,
    };
    d.require(fits, format_args!("a copy or memset has {:#x} on the wrong side", range.start))?;
    match d.translate(range, Agent::Engine(device), write) {
        Ok(_) => Ok(()),
        Err(why) => d.refuse(Code::INVALID_VALUE, format!("a copy or memset would {why}")),
    }
}

/// Copies rows of `(to, from)` addresses, on a stream or synchronously.
fn rows(
    d: &mut Driver,
    rows: &[(u64, u64)],
    bytes: u64,
    sides: (Side, Side),
    on: Option<u64>,
) -> Outcome {
    let stream = d.stream(on.unwrap_or(LEGACY))?;
    let device = d.stream_device(stream);
    let Some(&(first_to, first_from)) = rows.first().filter(|_| bytes > 0) else { return Ok(()) };
    for &(to, from) in rows {
        check(d, span(to, bytes), sides.0, device, true)?;
        check(d, span(from, bytes), sides.1, device, false)?;
        d.require(to.abs_diff(from) >= bytes, "a copy whose ends overlap")?;
    }
    let on_host = |address| {
        let area = d.memory.area(address);
        area.is_none_or(|area| matches!(area.kind, Kind::Pinned | Kind::Registered { .. }))
    };
    let staged = d.memory.is_pageable(first_from) && !on_host(first_to);
    let pageable = d.memory.is_pageable(first_from) || d.memory.is_pageable(first_to);
    let waits = !staged && (pageable || on.is_none() && (on_host(first_to) || on_host(first_from)));

    let to: Vec<_> = rows.iter().map(|row| span(row.0, bytes)).collect();
    let mut touches = to.clone();
    let source = if staged {
        if on.is_none() {
            stream::drain(d, stream)?;
        }
        let mut copies = vec![vec![0; bytes as usize]; rows.len()];
        for (copy, row) in copies.iter_mut().zip(rows) {
            d.load(row.1, copy, Agent::Engine(device)).map_err(|_| Code::INVALID_VALUE)?;
        }
        Source::Staged(copies)
    } else {
        touches.extend(rows.iter().map(|row| span(row.1, bytes)));
        Source::Memory(rows.iter().map(|row| row.1).collect())
    };
    d.enqueue(stream, Work::Transfer(Transfer { device, source, to }), touches);
    if waits { stream::drain(d, stream) } else { Ok(()) }
}

pub(super) fn now(to: Side, from: Side) -> impl Fn(&mut Driver, u64, u64, u64) -> Outcome {
    move |d, dst, src, bytes| rows(d, &[(dst, src)], bytes, (to, from), None)
}

pub(super) fn queued(to: Side, from: Side) -> impl Fn(&mut Driver, u64, u64, u64, u64) -> Outcome {
    move |d, dst, src, bytes, stream| rows(d, &[(dst, src)], bytes, (to, from), Some(stream))
}

pub(super) fn peer(
    d: &mut Driver,
    to: u64,
    _: u64,
    from: u64,
    _: u64,
    bytes: u64,
    stream: u64,
) -> Outcome {
    rows(d, &[(to, from)], bytes, (Side::Device, Side::Device), Some(stream))
}

/// One end of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct End {
    x: u64,
    y: u64,
    kind: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Rectangle {
    from: End,
    to: End,
    width: u64,
    height: u64,
}

pub(super) fn rectangle(d: &mut Driver, copy: In<Rectangle>, on: Option<u64>) -> Outcome {
    let Rectangle { from, to, width, height } = copy.at(0)?;
    let mut corner = |end: End| {
        d.require(height <= 1 || end.x + width <= end.pitch, "a 2-D copy wider than its pitch")?;
        let (side, base) = match end.kind {
            1 => (Side::Host, end.host),
            2 => (Side::Device, end.device),
            4 => (Side::Any, end.device),
            _ => return Err(Code::NOT_SUPPORTED),
        };
        Ok((side, base + end.y * end.pitch + end.x))
    };
    let ((to_side, dst), (from_side, src)) = (corner(to)?, corner(from)?);
    let all: Vec<_> =
        (0..height).map(|row| (dst + row * to.pitch, src + row * from.pitch)).collect();
    rows(d, &all, width, (to_side, from_side), on)
}

pub(super) fn set(
    d: &mut Driver,
    address: u64,
    pattern: &[u8],
    count: u64,
    on: Option<u64>,
) -> Outcome {
    let stream = d.stream(on.unwrap_or(LEGACY))?;
    let (device, size) = (d.stream_device(stream), pattern.len() as u64);
    let range = span(address, count.saturating_mul(size));
    if range.is_empty() {
        return Ok(());
    }
    d.require(address.is_multiple_of(size), "a memset at an unaligned address")?;
    check(d, range.clone(), Side::Device, device, true)?;
    let pinned = d.memory.area(address).is_some_and(|area| matches!(area.kind, Kind::Pinned));
    d.enqueue(stream, Work::Transfer(Transfer::fill(device, range.clone(), pattern)), vec![range]);
    if pinned && on.is_none() { stream::drain(d, stream) } else { Ok(()) }
}
