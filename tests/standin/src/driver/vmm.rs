//! Virtual memory management: reservations, handles, mappings and access.
//!
//! A handle's memory is a shared host mapping that only the driver sees. It appears at a mapped
//! address only when the host is given access, so the CPU faults on device-only mappings.

use std::ops::Range;

use super::abi::{In, Location, Out};
use super::block::Block;
use super::space::{Kind, Space, span};
use super::{Driver, Outcome, State, supported};
use crate::Code;
use crate::config::MAX_DEVICES;

const READ: u32 = 1;
const READ_WRITE: u32 = 3;

pub(super) struct Reservation {
    pub range: Range<u64>,
    block: Block,
}

pub(super) struct Handle {
    /// `None` for host memory.
    pub device: Option<usize>,
    pub released: bool,
    /// Its mappings, plus one until it is released.
    references: usize,
    memory: Block,
}

pub(super) struct Mapping {
    pub handle: u64,
    /// For each device, the access flags and the logical time since which it has had any.
    access: [(u32, u64); MAX_DEVICES],
    host_access: u32,
}

impl Mapping {
    pub fn granted_since(&self, device: usize, write: bool) -> Option<u64> {
        let (flags, since) = self.access[device];
        (flags >= if write { READ_WRITE } else { READ }).then_some(since)
    }
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

/// `CUmemAccessDesc`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Access {
    location: Location,
    flags: u32,
}

impl Space {
    pub(super) fn drop_reference(&mut self, id: u64) {
        let handle = self.handles.get_mut(&id).expect("a referenced handle stays");
        handle.references -= 1;
        if handle.references == 0 {
            let (device, bytes) = (handle.device, handle.memory.bytes);
            self.users.forget(span(handle.memory.start, bytes));
            self.usage(device).current -= bytes;
            self.handles.remove(&id);
        }
    }
}

impl State {
    /// The device that a location names, or `None` for the host.
    fn place(&self, location: Location) -> Outcome<Option<usize>> {
        supported(self.config.vmm)?;
        match location.kind {
            Location::DEVICE => self.device(location.id).map(Some),
            Location::HOST_NUMA => supported(self.has_host_handles()).map(|()| None),
            Location::HOST if self.config.version >= 13000 => {
                supported(self.has_host_handles()).map(|()| None)
            }
            _ => Err(Code::INVALID_VALUE),
        }
    }

    fn require_granular(&mut self, call: &str, address: u64, bytes: u64) -> Outcome {
        supported(self.config.vmm)?;
        let unit = self.config.granularity;
        let granular = bytes > 0 && (address | bytes).is_multiple_of(unit);
        self.require(
            granular,
            format_args!("{call} of {bytes} bytes at {address:#x}: not in units of {unit}"),
        )
    }

    /// The mappings that make up exactly this range.
    fn whole_mappings(&mut self, call: &str, range: Range<u64>) -> Outcome<Vec<Range<u64>>> {
        let (mut mappings, mut at) = (Vec::new(), range.start);
        while let Some(area) = self.memory.areas.get(&at).filter(|_| at < range.end) {
            let Kind::Mapped(_) = area.kind else { break };
            mappings.push(area.range.clone());
            at = area.range.end;
        }
        let whole = at == range.end && !mappings.is_empty();
        self.require(whole, format_args!("{call} of {range:#x?}, which is not whole mappings"))?;
        Ok(mappings)
    }

    fn live_handle(&mut self, call: &str, id: u64) -> Outcome<&mut Handle> {
        let live = self.memory.handles.get(&id).is_some_and(|handle| !handle.released);
        self.require(live, format_args!("{call} of {id:#x}, which is no memory handle"))?;
        self.memory.handles.get_mut(&id).ok_or(Code::INVALID_VALUE)
    }
}

pub(super) fn granularity(
    d: &mut Driver,
    out: Out<u64>,
    of: In<Properties>,
    _option: u32,
) -> Outcome {
    d.place(of.at(0)?.location)?;
    out.put(d.config.granularity)
}

pub(super) fn reserve(
    d: &mut Driver,
    out: Out<u64>,
    bytes: u64,
    align: u64,
    _hint: u64,
    flags: u64,
) -> Outcome {
    d.require_granular("cuMemAddressReserve", 0, bytes)?;
    let valid = flags == 0 && (align == 0 || align.is_power_of_two());
    d.require(valid, "cuMemAddressReserve with flags or an alignment that is no power of two")?;
    let align = align.max(d.config.granularity);
    let block = Block::addresses(bytes.checked_add(align).ok_or(Code::OUT_OF_MEMORY)?)?;
    let start = block.start.next_multiple_of(align);
    out.put(start)?;
    d.memory.reservations.insert(start, Reservation { range: span(start, bytes), block });
    Ok(())
}

pub(super) fn free_addresses(d: &mut Driver, address: u64, bytes: u64) -> Outcome {
    let range = span(address, bytes);
    let exact = d.memory.reservations.get(&address).is_some_and(|r| r.range == range);
    d.require(
        exact,
        format_args!("cuMemAddressFree of {range:#x?}, which is not one reservation"),
    )?;
    let empty = d.memory.overlapping(range.clone()).is_none();
    d.require(empty, format_args!("cuMemAddressFree of {range:#x?}, which is still mapped"))?;
    d.memory.reservations.remove(&address);
    Ok(())
}

pub(super) fn create(
    d: &mut Driver,
    out: Out<u64>,
    bytes: u64,
    of: In<Properties>,
    flags: u64,
) -> Outcome {
    let Properties { kind, location, .. } = of.at(0)?;
    let device = d.place(location)?;
    d.require_granular("cuMemCreate", 0, bytes)?;
    d.require(kind == 1 && flags == 0, "cuMemCreate with flags, or not of pinned memory")?;
    d.require(location.kind != Location::HOST_NUMA || location.id == 0, "no such NUMA node")?;
    let id = d.new_handle();
    out.put(id)?;
    let memory = d.charge(device, bytes, || Block::shared(bytes))?;
    d.memory.handles.insert(id, Handle { device, released: false, references: 1, memory });
    Ok(())
}

pub(super) fn release(d: &mut Driver, id: u64) -> Outcome {
    d.live_handle("cuMemRelease", id)?.released = true;
    d.memory.drop_reference(id);
    Ok(())
}

pub(super) fn map(
    d: &mut Driver,
    address: u64,
    bytes: u64,
    offset: u64,
    id: u64,
    flags: u64,
) -> Outcome {
    d.require_granular("cuMemMap", address, bytes)?;
    let size = d.live_handle("cuMemMap", id)?.memory.bytes;
    if offset != 0 || bytes != size {
        return d
            .refuse(Code::NOT_SUPPORTED, "cuMemMap with an offset, or not of the whole handle");
    }
    let range = span(address, bytes);
    let reserved = d.memory.reservation(address).is_some_and(|r| range.end <= r.range.end);
    d.require(
        reserved && flags == 0,
        format_args!("cuMemMap of {range:#x?}: flags, or not reserved"),
    )?;
    let vacant = d.memory.overlapping(range.clone()).is_none();
    d.require(vacant, format_args!("cuMemMap of {range:#x?}, which is already mapped"))?;

    let handle = d.live_handle("cuMemMap", id)?;
    handle.references += 1;
    let bytes_at = handle.memory.start;
    let mapping = Mapping { handle: id, access: Default::default(), host_access: 0 };
    d.add_area(range, bytes_at, Kind::Mapped(mapping), Vec::new());
    Ok(())
}

pub(super) fn unmap(d: &mut Driver, address: u64, bytes: u64) -> Outcome {
    let mappings = d.whole_mappings("cuMemUnmap", span(address, bytes))?;
    d.require_unused("cuMemUnmap", span(address, bytes))?;
    for Range { start, end } in mappings {
        if matches!(&d.memory.areas[&start].kind, Kind::Mapped(mapping) if mapping.host_access != 0)
        {
            d.memory
                .reservation(start)
                .expect("mappings are reserved")
                .block
                .hide(start, end - start);
        }
        d.memory.remove(start);
    }
    Ok(())
}

pub(super) fn set_access(
    d: &mut Driver,
    address: u64,
    bytes: u64,
    list: In<Access>,
    count: u64,
) -> Outcome {
    let mappings = d.whole_mappings("cuMemSetAccess", span(address, bytes))?;
    d.require(count > 0, "cuMemSetAccess with no locations")?;
    let mut grants = Vec::new();
    for Access { location, flags } in list.list(count)? {
        let place = d.place(location)?;
        d.require([0, READ, READ_WRITE].contains(&flags), "cuMemSetAccess with unknown flags")?;
        for range in &mappings {
            match (d.memory.owner(&d.memory.areas[&range.start]), place) {
                (Some(_), None) => {
                    return d.refuse(Code::NOT_SUPPORTED, "host access to device memory");
                }
                (Some(owner), Some(user)) if owner != user && !d.config.peer => {
                    return Err(Code::INVALID_DEVICE);
                }
                _ => grants.push((range.clone(), place, flags)),
            }
        }
    }
    if grants.iter().any(|(_, place, flags)| place.is_some() && *flags == 0) {
        d.require_unused("revoking access", span(address, bytes))?;
    }
    let now = d.tick();
    grants
        .into_iter()
        .try_for_each(|(range, place, flags)| grant(&mut d.memory, range, place, flags, now))
}

fn grant(
    space: &mut Space,
    range: Range<u64>,
    place: Option<usize>,
    flags: u32,
    now: u64,
) -> Outcome {
    let Some(Kind::Mapped(mapping)) = space.areas.get_mut(&range.start).map(|area| &mut area.kind)
    else {
        return Err(Code::INVALID_VALUE);
    };
    if let Some(device) = place {
        let (before, since) = mapping.access[device];
        mapping.access[device] = (flags, if before == 0 { now } else { since });
        return Ok(());
    }
    mapping.host_access = flags;
    let (memory, bytes) = (&space.handles[&mapping.handle].memory, range.end - range.start);
    let addresses = &space.reservation(range.start).expect("mappings are reserved").block;
    match flags {
        0 => addresses.hide(range.start, bytes),
        _ => addresses.show(range.start, bytes, memory)?,
    }
    if flags == READ {
        addresses.protect(range.start, bytes, libc::PROT_READ);
    }
    Ok(())
}
