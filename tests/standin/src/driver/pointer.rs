//! Questions about pointers. An address that is reserved but not mapped is unknown.

use super::abi::{In, Out, Param};
use super::space::{Holder, Kind};
use super::{Driver, Outcome};
use crate::Code;

pub(super) fn range(d: &mut Driver, base: Out<u64>, size: Out<u64>, address: u64) -> Outcome {
    let range = &d.memory.area(address).ok_or(Code::NOT_FOUND)?.range;
    // Either pointer may be null.
    let _ = (base.put(range.start), size.put(range.end - range.start));
    Ok(())
}

/// Only plain allocations have one. No other process can open it.
pub(super) fn ipc_handle(d: &mut Driver, out: Out<[u64; 8]>, address: u64) -> Outcome {
    let shareable = value(d, 10, address) == Some(1);
    if shareable { out.put([address; 8]) } else { Err(Code::INVALID_VALUE) }
}

fn value(d: &Driver, attribute: u32, address: u64) -> Option<u64> {
    let area = d.memory.area(address)?;
    let (owner, managed) = (d.memory.owner(area), matches!(area.kind, Kind::Managed(_)));
    let whole = d.memory.reservation(address).map_or(&area.range, |reserved| &reserved.range);
    let home = d.contexts.get(&area.context).map_or(0, |context| context.device);
    let holder = if let Kind::Device { holder, .. } = area.kind { Some(holder) } else { None };
    Some(match (attribute, holder) {
        (1, _) => area.context,                              // CONTEXT
        (2, _) => 1 + u64::from(owner.is_some() || managed), // MEMORY_TYPE
        (3, _) => address,                                   // DEVICE_POINTER
        (4, _) => owner.is_none().then_some(address)?,       // HOST_POINTER
        (7, _) => area.born,                                 // BUFFER_ID
        (8, _) => managed.into(),                            // IS_MANAGED
        (9, _) => owner.unwrap_or(home) as u64,              // DEVICE_ORDINAL
        (10, _) => (holder == Some(Holder::Program)).into(), // IS_LEGACY_CUDA_IPC_CAPABLE
        (11, _) => whole.start,                              // RANGE_START_ADDR
        (12, _) => whole.end - whole.start,                  // RANGE_SIZE
        (13, _) => 1,                                        // MAPPED
        (16, _) => 3,                                        // ACCESS_FLAGS
        (17, Some(Holder::Pool(pool))) => pool,              // MEMPOOL_HANDLE
        (6 | 14 | 15 | 17, _) => 0,
        _ => return None,
    })
}

fn put(out: Out<u64>, attribute: u32, value: u64) -> Outcome {
    match attribute {
        1 | 3 | 4 | 7 | 11 | 12 | 14 | 17 => out.put(value),
        2 | 6 | 8..=10 | 13 | 15 | 16 => out.cast().put(value as u32),
        _ => Err(Code::INVALID_VALUE),
    }
}

pub(super) fn attribute(d: &mut Driver, out: Out<u64>, attribute: u32, address: u64) -> Outcome {
    put(out, attribute, value(d, attribute, address).ok_or(Code::INVALID_VALUE)?)
}

/// Unlike [`attribute`], it answers for an unknown address: with zeros, and no device.
pub(super) fn attributes(
    d: &mut Driver,
    count: u32,
    which: In<u32>,
    outs: In<u64>,
    address: u64,
) -> Outcome {
    (0..count.into()).try_for_each(|index| {
        let attribute = which.at(index)?;
        let unknown = if attribute == 9 { -2_i64 as u64 } else { 0 };
        let value = value(d, attribute, address).unwrap_or(unknown);
        put(Out::from_word(outs.at(index)?), attribute, value)
    })
}
