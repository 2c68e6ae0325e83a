//! Stream-ordered allocation and its pools. A pool keeps nothing that has been freed.

use std::collections::BTreeMap;

use super::abi::{In, Location, Out};
use super::graph::Action;
use super::queue::Work;
use super::space::{Holder, Kind};
use super::{Driver, Outcome, State, supported};
use crate::Code;

const RESERVED: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED: u32 = 7;
const USED_HIGH: u32 = 8;

pub(super) struct Pool {
    device: usize,
    pub created: bool,
    attributes: BTreeMap<u32, u64>,
}

/// The start of `CUmemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Properties {
    kinds: [u32; 2],
    location: Location,
}

impl State {
    fn default_pool(&mut self, device: usize) -> Outcome<u64> {
        supported(self.config.pools)?;
        let handle = 0x2000 + device as u64 * 16;
        self.pools.entry(handle).or_insert(Pool { device, created: false, attributes: [].into() });
        Ok(handle)
    }

    fn pool(&mut self, handle: u64) -> Outcome<&mut Pool> {
        self.require(self.pools.contains_key(&handle), format_args!("{handle:#x} is no pool"))?;
        self.pools.get_mut(&handle).ok_or(Code::INVALID_VALUE)
    }

    fn used(&self, pool: u64) -> u64 {
        let of_pool = self.memory.areas.values().filter(
            |area| matches!(area.kind, Kind::Device { holder, .. } if holder == Holder::Pool(pool)),
        );
        of_pool.map(|area| area.range.end - area.range.start).sum()
    }
}

pub(super) fn default(d: &mut Driver, out: Out<u64>, device: i32) -> Outcome {
    let device = d.device(device)?;
    out.put(d.default_pool(device)?)
}

pub(super) fn create(d: &mut Driver, out: Out<u64>, properties: In<Properties>) -> Outcome {
    let location = properties.at(0)?.location;
    supported(d.config.pools && location.kind == Location::DEVICE)?;
    let (device, handle) = (d.device(location.id)?, d.new_handle());
    out.put(handle)?;
    d.pools.insert(handle, Pool { device, created: true, attributes: [].into() });
    Ok(())
}

pub(super) fn destroy(d: &mut Driver, pool: u64) -> Outcome {
    let created = d.pool(pool)?.created;
    d.require(created, "cuMemPoolDestroy of a default pool")?;
    d.pools.remove(&pool);
    Ok(())
}

pub(super) fn trim(d: &mut Driver, pool: u64, _keep: u64) -> Outcome {
    d.pool(pool).map(drop)
}

/// The first three attributes are `int`s, and the rest have 64 bits.
pub(super) fn set_attribute(d: &mut Driver, pool: u64, which: u32, value: In<u64>) -> Outcome {
    let value = match which {
        1..=3 => value.cast::<u32>().at(0)?.into(),
        4 | RESERVED_HIGH | USED_HIGH => value.at(0)?,
        _ => return Err(Code::INVALID_VALUE),
    };
    d.pool(pool)?.attributes.insert(which, value);
    Ok(())
}

pub(super) fn attribute(d: &mut Driver, pool: u64, which: u32, out: Out<u64>) -> Outcome {
    let (stored, used) = (d.pool(pool)?.attributes.get(&which).copied(), d.used(pool));
    match which {
        1..=3 => out.cast().put(stored.unwrap_or(1) as u32),
        4 | RESERVED_HIGH | USED_HIGH => out.put(stored.unwrap_or(0)),
        RESERVED | USED => out.put(used),
        _ => Err(Code::INVALID_VALUE),
    }
}

pub(super) fn alloc(d: &mut Driver, out: Out<u64>, bytes: u64, stream: u64) -> Outcome {
    let id = d.stream(stream)?;
    let device = d.stream_device(id);
    let pool = d.default_pool(device)?;
    alloc_from(d, out, bytes, pool, stream)
}

pub(super) fn alloc_from(
    d: &mut Driver,
    out: Out<u64>,
    bytes: u64,
    pool: u64,
    stream: u64,
) -> Outcome {
    let (stream, device) = (d.stream(stream)?, d.pool(pool)?.device);
    out.put(0)?;
    if bytes == 0 {
        return Ok(());
    }
    if let Some(graph) = d.capturing(stream)? {
        let address = d.allocate(device, bytes, Holder::Graph)?;
        return out.put(address).and(d.capture(graph, stream, Action::Allocate { address, bytes }));
    }
    // A pool would reuse what this stream has queued to be freed.
    out.put(d.allocate(device, bytes, Holder::Pool(pool)).or_else(|_| {
        super::stream::drain(d, stream)?;
        d.allocate(device, bytes, Holder::Pool(pool))
    })?)?;
    let used = d.used(pool);
    for which in [RESERVED_HIGH, USED_HIGH] {
        let high = d.pool(pool)?.attributes.entry(which).or_default();
        *high = used.max(*high);
    }
    Ok(())
}

pub(super) fn free(d: &mut Driver, address: u64, stream: u64) -> Outcome {
    let stream = d.stream(stream)?;
    let capture = d.capturing(stream)?;
    let holder = d.memory.areas.get_mut(&address).and_then(|area| match &mut area.kind {
        Kind::Device { holder, .. } => Some(holder),
        _ => None,
    });
    match (holder, capture) {
        (Some(Holder::Graph), Some(graph)) => d.capture(graph, stream, Action::Free(address)),
        (Some(Holder::Graph), None) => Ok(()),
        (Some(holder @ (Holder::Program | Holder::Pool(_))), None) => {
            *holder = Holder::Driver;
            d.enqueue(stream, Work::Free(address), Vec::new());
            Ok(())
        }
        _ => d.require(address == 0, format_args!("cuMemFreeAsync of {address:#x}")),
    }
}
