//! Plain allocations, pinned and registered host memory, and questions about pointers.

use super::abi::Out;
use super::block::{self, Block};
use super::queue::Work;
use super::space::{Kind, span};
use super::{Driver, Outcome, supported};
use crate::Code;

const REGISTER_READ_ONLY: u32 = 8;

pub(super) fn info(d: &mut Driver, free: Out<u64>, total: Out<u64>) -> Outcome {
    free.put(d.config.memory.saturating_sub(d.memory.device_use[d.current_device()].current))?;
    total.put(d.config.memory)
}

pub(super) fn alloc(d: &mut Driver, out: Out<u64>, bytes: u64) -> Outcome {
    let device = d.current_device();
    alloc_on(d, device, out, bytes)
}

fn alloc_on(d: &mut Driver, device: usize, out: Out<u64>, bytes: u64) -> Outcome {
    out.put(0)?;
    d.require(bytes > 0, "cuMemAlloc of 0 bytes")?;
    let make = || Ok((Block::addresses(bytes)?, Block::private(bytes)?));
    let (addresses, memory) = d.charge(Some(device), bytes, make)?;
    let (start, kind) = (addresses.start, Kind::Device { device, freeing: false });
    d.add_area(span(start, bytes), memory.start, kind, vec![addresses, memory]);
    out.put(start)
}

pub(super) fn alloc_async(d: &mut Driver, out: Out<u64>, bytes: u64, stream: u64) -> Outcome {
    supported(d.config.pools)?;
    let stream = d.stream(stream)?;
    let device = d.stream_device(stream);
    if bytes == 0 {
        return out.put(0);
    }
    // A pool would reuse what this stream has queued to be freed.
    alloc_on(d, device, out, bytes).or_else(|_| {
        super::stream::drain(d, stream)?;
        alloc_on(d, device, out, bytes)
    })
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
        matches!(kind, Kind::Device { freeing: false, .. } | Kind::Managed(_))
    })
}

pub(super) fn free_async(d: &mut Driver, address: u64, stream: u64) -> Outcome {
    let stream = d.stream(stream)?;
    match d.memory.areas.get_mut(&address).map(|area| &mut area.kind) {
        Some(Kind::Device { freeing: freeing @ false, .. }) => *freeing = true,
        _ => return d.require(address == 0, format_args!("cuMemFreeAsync of {address:#x}")),
    }
    d.enqueue(stream, Work::Free(address), Vec::new());
    Ok(())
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

pub(super) fn address_range(
    d: &mut Driver,
    base: Out<u64>,
    size: Out<u64>,
    address: u64,
) -> Outcome {
    let range = &d.memory.area(address).ok_or(Code::NOT_FOUND)?.range;
    // Either pointer may be null.
    let _ = (base.put(range.start), size.put(range.end - range.start));
    Ok(())
}

pub(super) fn attribute(d: &mut Driver, out: Out<u64>, attribute: u32, address: u64) -> Outcome {
    let area = d.memory.area(address).ok_or(Code::INVALID_VALUE)?;
    let (owner, managed) = (d.memory.owner(area), matches!(area.kind, Kind::Managed(_)));
    let whole = d.memory.reservation(address).map_or(&area.range, |reserved| &reserved.range);
    let home = d.contexts.get(&area.context).map_or(0, |context| context.device);
    let narrow = out.cast::<u32>();
    match attribute {
        1 => out.put(area.context), // CONTEXT
        2 => narrow.put(if owner.is_some() || managed { 2 } else { 1 }), // MEMORY_TYPE
        3 => out.put(address),      // DEVICE_POINTER
        4 if owner.is_none() => out.put(address), // HOST_POINTER
        7 => out.put(area.born),    // BUFFER_ID
        8 => narrow.put(managed.into()), // IS_MANAGED
        9 => narrow.put(owner.unwrap_or(home) as u32), // DEVICE_ORDINAL
        11 => out.put(whole.start), // RANGE_START_ADDR
        12 => out.put(whole.end - whole.start), // RANGE_SIZE
        13 => narrow.put(1),        // MAPPED
        _ => Err(Code::INVALID_VALUE),
    }
}
