//! Copies and memsets, with the driver's rules on which of them wait.
//!
//! Pageable memory is read during the call, and a copy into it is complete on return. Even the
//! synchronous calls return early where a real driver may: from pageable memory to a device,
//! between devices, and for a memset of anything but pinned memory.

use std::ops::Range;

use super::abi::In;
use super::graph::{self, Action};
use super::order::Actor;
use super::queue::{Role, Work};
use super::space::{Agent, Kind, span};
use super::{Driver, Outcome, State, stream};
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

    pub fn run(&self, state: &mut State, actor: &Actor) -> Result<(), String> {
        let agent = Agent::Engine(self.device);
        for (row, to) in self.to.iter().enumerate() {
            for at in to.clone().step_by(PIECE as usize) {
                let (offset, bytes) = (at - to.start, PIECE.min(to.end - at) as usize);
                let data = match &self.source {
                    Source::Staged(rows) => rows[row][offset as usize..][..bytes].to_vec(),
                    Source::Pattern(pattern) => pattern.repeat(bytes / pattern.len()),
                    Source::Memory(rows) => {
                        let mut data = vec![0; bytes];
                        state.load(rows[row] + offset, &mut data, agent, Some(actor))?;
                        data
                    }
                };
                state.store(at, &data, agent, Some(actor))?;
            }
        }
        Ok(())
    }
}

/// What a call says of a pointer, as a `CUmemorytype`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Host = 1,
    Device = 2,
    Any = 4,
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

/// One end of `CUDA_MEMCPY3D`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct End {
    x: u64,
    y: u64,
    z: u64,
    level: u64,
    kind: u32,
    host: u64,
    device: u64,
    array: [u64; 2],
    pitch: u64,
    height: u64,
}

impl End {
    fn linear(side: Side, address: u64) -> Self {
        let (host, device) = if side == Side::Host { (address, 0) } else { (0, address) };
        Self { kind: side as u32, host, device, ..Self::default() }
    }

    fn side(&self) -> Outcome<Side> {
        let sides = [Side::Host, Side::Device, Side::Any];
        sides.into_iter().find(|side| *side as u32 == self.kind).ok_or(Code::NOT_SUPPORTED)
    }

    fn row(&self, y: u64, z: u64) -> u64 {
        let base = if self.kind == Side::Host as u32 { self.host } else { self.device };
        base + ((self.z + z) * self.height + self.y + y) * self.pitch + self.x
    }
}

/// `CUDA_MEMCPY3D`, which every copy becomes.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Volume {
    from: End,
    to: End,
    width: u64,
    height: u64,
    depth: u64,
}

impl Volume {
    fn linear(to: (Side, u64), from: (Side, u64), width: u64) -> Self {
        let (to, from) = (End::linear(to.0, to.1), End::linear(from.0, from.1));
        Self { from, to, width, height: 1, depth: 1 }
    }

    /// The `(to, from)` addresses of each row.
    pub fn checked_rows(&self, d: &mut Driver, device: usize) -> Outcome<Vec<(u64, u64)>> {
        let Self { from, to, width, height, depth } = *self;
        for end in [from, to] {
            let fits = (height * depth <= 1 || end.x + width <= end.pitch)
                && (depth <= 1 || end.y + height <= end.height);
            d.require(fits, "a copy that is wider than its pitch, or higher than its slices")?;
        }
        let rows = if width == 0 { 0 } else { height * depth };
        let checked = |n| {
            let (y, z) = (n % height, n / height);
            let (target, source) = (to.row(y, z), from.row(y, z));
            check(d, span(target, width), to.side()?, device, true)?;
            check(d, span(source, width), from.side()?, device, false)?;
            d.require(target.abs_diff(source) >= width, "a copy whose ends overlap")?;
            Ok((target, source))
        };
        (0..rows).map(checked).collect()
    }

    pub fn enqueue(&self, d: &mut Driver, stream: u64, synchronous: bool) -> Outcome {
        let (device, bytes) = (d.stream_device(stream), self.width);
        let rows = self.checked_rows(d, device)?;
        let Some(&(first_to, first_from)) = rows.first() else { return Ok(()) };
        let on_host = |address| {
            let area = d.memory.area(address);
            area.is_none_or(|area| matches!(area.kind, Kind::Pinned | Kind::Registered { .. }))
        };
        let staged = d.memory.is_pageable(first_from) && !on_host(first_to);
        let pageable = d.memory.is_pageable(first_from) || d.memory.is_pageable(first_to);
        let waits =
            !staged && (pageable || synchronous && (on_host(first_to) || on_host(first_from)));

        let to: Vec<_> = rows.iter().map(|row| span(row.0, bytes)).collect();
        let mut touches = to.clone();
        let source = if staged {
            if synchronous {
                stream::drain(d, stream)?;
            }
            let mut copies = vec![vec![0; bytes as usize]; rows.len()];
            for (copy, row) in copies.iter_mut().zip(&rows) {
                d.load(row.1, copy, Agent::Engine(device), None)
                    .map_err(|_| Code::INVALID_VALUE)?;
            }
            Source::Staged(copies)
        } else {
            touches.extend(rows.iter().map(|row| span(row.1, bytes)));
            Source::Memory(rows.iter().map(|row| row.1).collect())
        };
        d.enqueue(stream, Work::Transfer(Transfer { device, source, to }), touches);
        if waits { stream::drain(d, stream) } else { Ok(()) }
    }

    /// Copies on a stream, or else synchronously.
    pub fn issue(self, d: &mut Driver, on: Option<u64>) -> Outcome {
        let stream = d.stream(on.unwrap_or(0))?;
        if on.is_some() {
            return graph::submit(d, stream, Action::Copy(self));
        }
        d.require_no_capture(stream, "a synchronous copy")?;
        self.enqueue(d, stream, true)
    }
}

pub(super) fn now(to: Side, from: Side) -> impl Fn(&mut Driver, u64, u64, u64) -> Outcome {
    move |d, dst, src, bytes| Volume::linear((to, dst), (from, src), bytes).issue(d, None)
}

pub(super) fn queued(to: Side, from: Side) -> impl Fn(&mut Driver, u64, u64, u64, u64) -> Outcome {
    move |d, dst, src, bytes, on| Volume::linear((to, dst), (from, src), bytes).issue(d, Some(on))
}

/// A batch has no order inside, so its copies run last to first.
pub(super) fn batch(d: &mut Driver, lists: [In<u64>; 3], count: u64, on: u64) -> Outcome {
    let (stream, [targets, sources, sizes]) = (d.stream(on)?, lists);
    let valid = count > 0 && d.streams[&stream].role != Role::Legacy;
    d.require(valid, "a batch that is empty or on the legacy stream")?;
    (0..count).rev().try_for_each(|n| {
        queued(Side::Any, Side::Any)(d, targets.at(n)?, sources.at(n)?, sizes.at(n)?, on)
    })
}

/// One end of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct FlatEnd {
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
    from: FlatEnd,
    to: FlatEnd,
    width: u64,
    height: u64,
}

pub(super) fn rectangle(d: &mut Driver, copy: In<Rectangle>, on: Option<u64>) -> Outcome {
    let Rectangle { from, to, width, height } = copy.at(0)?;
    let [from, to] = [from, to].map(|FlatEnd { x, y, kind, host, device, pitch, .. }| End {
        x,
        y,
        kind,
        host,
        device,
        pitch,
        ..End::default()
    });
    Volume { from, to, width, height, depth: 1 }.issue(d, on)
}

/// `CUDA_MEMSET_NODE_PARAMS`, which every memset becomes.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Fill {
    pub address: u64,
    pub pitch: u64,
    pub value: u32,
    pub size: u32,
    pub width: u64,
    pub height: u64,
}

impl Fill {
    pub fn linear(address: u64, value: u32, size: u32, width: u64) -> Self {
        Self { address, pitch: 0, value, size, width, height: 1 }
    }

    pub fn checked_rows(&self, d: &mut Driver, device: usize) -> Outcome<Vec<Range<u64>>> {
        let (size, bytes) = (u64::from(self.size), self.width.saturating_mul(self.size.into()));
        let checked = |y| {
            let row = span(self.address + y * self.pitch, bytes);
            let valid = matches!(size, 1 | 2 | 4) && row.start.is_multiple_of(size);
            d.require(valid, "a memset at an unaligned address")?;
            d.require(y == 0 || bytes <= self.pitch, "a memset that is wider than its pitch")?;
            check(d, row.clone(), Side::Device, device, true).map(|()| row)
        };
        (0..if bytes == 0 { 0 } else { self.height }).map(checked).collect()
    }

    pub fn enqueue(&self, d: &mut Driver, stream: u64) -> Outcome {
        let device = d.stream_device(stream);
        let to = self.checked_rows(d, device)?;
        if !to.is_empty() {
            let source = Source::Pattern(self.value.to_le_bytes()[..self.size as usize].into());
            d.enqueue(stream, Work::Transfer(Transfer { device, source, to: to.clone() }), to);
        }
        Ok(())
    }

    /// Sets on a stream, or else as the synchronous calls do.
    pub fn issue(self, d: &mut Driver, on: Option<u64>) -> Outcome {
        let stream = d.stream(on.unwrap_or(0))?;
        graph::submit(d, stream, Action::Set(self))?;
        let area = d.memory.area(self.address);
        let pinned = area.is_some_and(|area| matches!(area.kind, Kind::Pinned));
        if pinned && on.is_none() { stream::drain(d, stream) } else { Ok(()) }
    }
}
