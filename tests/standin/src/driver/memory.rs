//! Plain allocations, and pinned and registered host memory.

use super::abi::Out;
use super::block::{self, Block};
use super::space::{Holder, Kind, span};
use super::{Driver, Outcome, State, supported};
use crate::Code;

const REGISTER_READ_ONLY: u32 = 8;

pub(super) fn info(d: &mut Driver, free: Out<u64>, total: Out<u64>) -> Outcome {
    free.put(d.config.memory.saturating_sub(d.memory.device_use[d.current_device()].current))?;
    total.put(d.config.memory)
}

impl State {
    pub(super) fn allocate(&mut self, device: usize, bytes: u64, holder: Holder) -> Outcome<u64> {
        let make = || Ok((Block::addresses(bytes)?, Block::private(bytes)?));
        let (addresses, memory) = self.charge(Some(device), bytes, make)?;
        let (start, kind) = (addresses.start, Kind::Device { device, holder });
        self.add_area(span(start, bytes), memory.start, kind, vec![addresses, memory]);
        Ok(start)
    }
}

pub(super) fn alloc(d: &mut Driver, out: Out<u64>, bytes: u64) -> Outcome {
    out.put(0)?;
    d.require(bytes > 0, "cuMemAlloc of 0 bytes")?;
    let device = d.current_device();
    out.put(d.allocate(device, bytes, Holder::Program)?)
}

pub(super) fn alloc_pitched(
    d: &mut Driver,
    out: Out<u64>,
    pitch: Out<u64>,
    width: u64,
    height: u64,
    element: u32,
) -> Outcome {
    d.require(matches!(element, 4 | 8 | 16), "cuMemAllocPitch with a bad size of element")?;
    let row = width.checked_next_multiple_of(512).ok_or(Code::OUT_OF_MEMORY)?;
    alloc(d, out, row.saturating_mul(height)).and(pitch.put(row))
}

/// Removes the area that starts at `address`, if `is_right` accepts it and nothing queued uses it.
fn remove(d: &mut Driver, call: &str, address: u64, is_right: fn(&Kind) -> bool) -> Outcome {
    let Some(area) = d.memory.areas.get(&address).filter(|area| is_right(&area.kind)) else {
        return d
            .refuse(Code::INVALID_VALUE, format!("{call} of {address:#x}, which is not its own"));
    };
    let range = area.range.clone();
    d.require_unused(call, range)?;
    d.memory.remove(address);
    Ok(())
}

pub(super) fn free(d: &mut Driver, address: u64) -> Outcome {
    if address == 0 {
        return Ok(());
    }
    remove(d, "cuMemFree", address, |kind| {
        matches!(
            kind,
            Kind::Device { holder: Holder::Program | Holder::Pool(_), .. } | Kind::Managed(_)
        )
    })
}

pub(super) fn host_alloc(d: &mut Driver, out: Out<u64>, bytes: u64, flags: u32) -> Outcome {
    out.put(0)?;
    d.require(bytes > 0 && flags < 8, "cuMemHostAlloc of 0 bytes or with unknown flags")?;
    let memory = d.charge(None, bytes, || Block::private(bytes))?;
    let start = memory.start;
    d.add_area(span(start, bytes), start, Kind::Pinned, vec![memory]);
    out.put(start)
}

pub(super) fn free_host(d: &mut Driver, address: u64) -> Outcome {
    remove(d, "cuMemFreeHost", address, |kind| matches!(kind, Kind::Pinned))
}

pub(super) fn register(d: &mut Driver, address: u64, bytes: u64, flags: u32) -> Outcome {
    d.require(address != 0 && bytes > 0 && flags < 16, "cuMemHostRegister with bad arguments")?;
    let (range, read_only) = (span(address, bytes), flags & REGISTER_READ_ONLY != 0);
    supported(d.config.register && (d.config.read_only_register || !read_only))?;
    if d.memory.overlapping(range.clone()).is_some() {
        return Err(Code::HOST_MEMORY_ALREADY_REGISTERED);
    }
    if !block::cpu_can(address, !read_only) || !block::cpu_can(range.end - 1, !read_only) {
        return Err(Code::INVALID_VALUE);
    }
    d.charge(None, bytes, || Ok(()))?;
    d.add_area(range, address, Kind::Registered { read_only }, Vec::new());
    Ok(())
}

pub(super) fn unregister(d: &mut Driver, address: u64) -> Outcome {
    if d.memory.area(address).is_none() {
        return d.refuse(Code::HOST_MEMORY_NOT_REGISTERED, "cuMemHostUnregister of unknown memory");
    }
    remove(d, "cuMemHostUnregister", address, |kind| matches!(kind, Kind::Registered { .. }))
}

pub(super) fn device_pointer(d: &mut Driver, out: Out<u64>, address: u64, _flags: u32) -> Outcome {
    match d.memory.area(address).map(|area| &area.kind) {
        Some(Kind::Pinned | Kind::Registered { .. } | Kind::Managed(_)) => out.put(address),
        _ => Err(Code::INVALID_VALUE),
    }
}
