//! Copies, memsets and the other calls that say exactly which bytes they touch.

use um_core::program::Use;

use super::Call;
use crate::abi::{Address, BatchCopy3d, Code, Extent, Handle, Outcome, Pitched};
use crate::driver::{self, MemoryKind, ask};
use crate::process;
use crate::reach::{Uses, key_of};
use crate::work::{Work, submit};

/// A long copy or memset goes in pieces of this part of the budget, so that it never runs in place.
const PIECES: u64 = 4;

/// The stream of a call. One with none is on the default stream, and may block.
type On = Option<Handle>;

/// Waits, outside the lock, for the work that the driver would wait for inside it. That work may
/// itself be waiting for a launch by another thread.
fn wait_if_blocking(call: &Call, to: Address, from: Address, on: On) {
    let stream = call.stream(on.unwrap_or(0));
    let Some(process) = process::lock().filter(|process| process.pager.is_some()) else { return };
    let kind = |end| if process.holds(end) { MemoryKind::Device } else { driver::memory_kind(end) };
    let blocks = match on {
        None => kind(to) != MemoryKind::Device || kind(from) != MemoryKind::Device,
        Some(_) => kind(to) == MemoryKind::Pageable,
    };
    if blocks && !process.streams.is_capturing(stream) {
        drop(process);
        // The copy itself reports any error.
        let _ = driver::synchronize(stream);
    }
}

/// Runs an operation on `bytes` from each start. `issue` takes an offset and a length.
fn in_pieces(
    call: &Call,
    work: &mut Work,
    ends: &[(Address, Use)],
    bytes: u64,
    issue: impl Fn(u64, u64) -> Code,
) -> Outcome {
    let claim = |work: &mut Work, offset: u64, bytes| {
        let mut uses = Uses::new();
        for &(start, how) in ends {
            work.claim(Extent { start: start + offset, bytes }, how, &mut uses)?;
        }
        Ok(uses)
    };
    let (whole, key) = (claim(work, 0, bytes)?, key_of(call.name));
    let page = work.pager.manager.page_size();
    let piece = (work.pager.budget / PIECES / page).saturating_sub(1).max(1) * page;
    if bytes <= piece || whole.is_empty() || !work.pager.is_leasing() || !work.runs() {
        return work.run(key, &whole, || call.pass());
    }
    (0..bytes).step_by(piece as usize).try_for_each(|offset| {
        let bytes = piece.min(bytes - offset);
        let uses = claim(work, offset, bytes)?;
        work.run(key, &uses, || issue(offset, bytes).result())
    })
}

fn note_pointers(work: &mut Work, to: Address, from: Address, bytes: u64) -> Outcome<Use> {
    let mut unused = Uses::new();
    for start in [to, from] {
        start.checked_add(bytes).and_then(|end| end.checked_add(8)).ok_or(Code::INVALID_VALUE)?;
        work.claim(Extent { start, bytes }, Use::Read, &mut unused)?;
    }
    // If the driver refuses the copy, the destination must still have its bytes.
    let certain = work.runs() && work.holders.copied(to, from, bytes, work.pager);
    Ok(if certain { Use::Replace } else { Use::Write })
}

/// Makes a small copy to the host by a kernel, if it is one.
fn read_small(
    call: &Call,
    work: &mut Work,
    (to, from, bytes): (Address, Address, u64),
    blocks: bool,
) -> Option<Outcome> {
    let names_host =
        matches!(call.name, "cuMemcpy" | "cuMemcpyAsync") || call.name.contains("DtoH");
    let peephole = work.peephole(from, bytes).filter(|_| names_host && !work.pager.holds(to))?;
    let queued_to = match driver::memory_kind(to) {
        MemoryKind::Pinned if !blocks => {
            let (room, _) = work.holders.find(to)?;
            let mapped = ask!(|out| cuMemHostGetDevicePointer_v2(out, to, 0));
            Some(mapped.ok().filter(|_| to + bytes <= room.end)?)
        }
        MemoryKind::Pinned => None,
        // A null destination is for the driver to refuse.
        MemoryKind::Pageable if to != 0 => None,
        _ => return None,
    };
    let (mut uses, stream) = (Uses::new(), work.stream);
    let claimed = work.claim(Extent { start: from, bytes }, Use::Read, &mut uses);
    // SAFETY: the source is leased, and the program gave the destination for this.
    let copy = || unsafe {
        match queued_to {
            Some(to) => peephole.queue(to, from, bytes, stream),
            None => peephole.read(to, from, bytes, stream),
        }
    };
    Some(claimed.and_then(|()| work.run(key_of(call.name), &uses, copy)))
}

/// `issue` makes the call with another destination, source and size.
pub fn linear(
    call: &Call,
    (to, from, bytes): (Address, Address, u64),
    on: On,
    issue: impl Fn(Address, Address, u64) -> Code,
) -> Outcome {
    wait_if_blocking(call, to, from, on);
    submit(call, on.unwrap_or(0), |work, _, _| {
        let ends = [(to, note_pointers(work, to, from, bytes)?), (from, Use::Read)];
        if let Some(outcome) = read_small(call, work, (to, from, bytes), on.is_none()) {
            return outcome;
        }
        in_pieces(call, work, &ends, bytes, |at, bytes| issue(to + at, from + at, bytes))
    })
}

/// A memset of `count` items. `issue` makes the call with another destination and count.
pub fn fill<Item>(
    call: &Call,
    (to, count): (Address, u64),
    on: On,
    issue: impl Fn(Address, u64) -> Code,
) -> Outcome {
    let item = size_of::<Item>() as u64;
    submit(call, on.unwrap_or(0), |work, _, _| {
        let bytes = count.saturating_mul(item);
        if !to.is_multiple_of(item) || to.checked_add(bytes).is_none() {
            return Err(Code::INVALID_VALUE);
        }
        let ends = [(to, Use::Replace)];
        in_pieces(call, work, &ends, bytes, |at, bytes| issue(to + at, bytes / item))?;
        if work.runs() {
            work.holders.erase(to..to + bytes);
        }
        Ok(())
    })
}

/// Any call that touches only these bytes.
pub fn touching(call: &Call, extents: &[(Option<Extent>, Use)], on: On) -> Outcome {
    submit(call, on.unwrap_or(0), |work, _, _| {
        let mut uses = Uses::new();
        for &(extent, how) in extents {
            extent.map_or(Ok(()), |extent| work.claim(extent, how, &mut uses))?;
        }
        work.run(key_of(call.name), &uses, || call.pass())
    })
}

pub fn bytes(call: &Call, start: Address, bytes: u64, how: Use, on: On) -> Outcome {
    touching(call, &[(Some(Extent { start, bytes }), how)], on)
}

pub fn fill_rows<Item>(
    call: &Call,
    (to, pitch): (Address, u64),
    shape: [u64; 2],
    on: On,
) -> Outcome {
    let width = shape[0].saturating_mul(size_of::<Item>() as u64);
    touching(call, &[(Some(Extent::rows(to, pitch, width, shape[1])), Use::Write)], on)
}

pub fn pitched(call: &Call, copy: Option<&impl Pitched>, on: On) -> Outcome {
    let [from, to] = copy.map_or([None; 2], Pitched::extents);
    if let (Some(to), Some(from)) = (to, from) {
        wait_if_blocking(call, to.start, from.start, on);
    }
    touching(call, &[(from, Use::Read), (to, Use::Write)], on)
}

pub fn batch(call: &Call, [to, from, bytes]: [&[u64]; 3], stream: Handle) -> Outcome {
    submit(call, stream, |work, _, _| {
        let mut uses = Uses::new();
        for ((&to, &from), &bytes) in to.iter().zip(from).zip(bytes) {
            note_pointers(work, to, from, bytes)?;
            work.claim(Extent { start: from, bytes }, Use::Read, &mut uses)?;
            work.claim(Extent { start: to, bytes }, Use::Write, &mut uses)?;
        }
        work.run(key_of(call.name), &uses, || call.pass())
    })
}

/// A call that may touch each allocation from one of these addresses to its end.
pub fn onwards(call: &Call, starts: impl Iterator<Item = Address>, stream: Handle) -> Outcome {
    submit(call, stream, |work, _, _| work.run_onwards(call, starts))
}

pub fn batch_3d(call: &Call, copies: &[BatchCopy3d], stream: Handle) -> Outcome {
    onwards(call, copies.iter().flat_map(|copy| &copy.ends).filter_map(|end| end.address()), stream)
}

/// A stream's wait for a value, or its write of one. Leases would order the write after the wait,
/// so the memory stays on the device instead.
pub fn signal(
    call: &Call,
    addresses: impl IntoIterator<Item = Address>,
    stream: Handle,
) -> Outcome {
    submit(call, stream, |work, _, _| {
        addresses.into_iter().try_for_each(|address| work.pin(address))?;
        work.before_blocking()?;
        call.pass()
    })
}
