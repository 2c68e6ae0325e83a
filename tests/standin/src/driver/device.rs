//! Initialisation, versions, error names and the facts about each device.

use std::ffi::c_char;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::Out;
use super::{Driver, Outcome, State};
use crate::Code;

impl State {
    pub(super) fn device(&self, ordinal: i32) -> Outcome<usize> {
        usize::try_from(ordinal)
            .ok()
            .filter(|n| *n < self.config.devices)
            .ok_or(Code::INVALID_DEVICE)
    }

    pub(super) fn has_host_handles(&self) -> bool {
        self.config.vmm && self.config.host_handles && self.config.version >= 12020
    }
}

pub(super) fn init(d: &mut Driver, flags: u32) -> Outcome {
    d.require(flags == 0, "cuInit with flags")?;
    d.device(0).map_err(|_| Code::NO_DEVICE)?;
    d.initialized = true;
    super::STARTED_IN.store(std::process::id(), Relaxed);
    d.load_symbols()
}

pub(super) fn version(d: &mut Driver, out: Out<u32>) -> Outcome {
    out.put(d.config.version)
}

pub(super) fn error_name(_: &mut Driver, code: u32, out: Out<*const c_char>) -> Outcome {
    let name = Code(code).name();
    out.put(name.map_or(std::ptr::null(), |name| name.as_ptr()))?;
    name.map(drop).ok_or(Code::INVALID_VALUE)
}

pub(super) fn count(d: &mut Driver, out: Out<i32>) -> Outcome {
    out.put(d.config.devices as i32)
}

pub(super) fn get(d: &mut Driver, out: Out<i32>, device: i32) -> Outcome {
    out.put(d.device(device)? as i32)
}

pub(super) fn name(d: &mut Driver, out: Out<u8>, capacity: u32, device: i32) -> Outcome {
    out.put_text(&format!("um stand-in GPU {}", d.device(device)?), capacity.into())
}

/// The domain is one that no machine has, so nobody mistakes a real card for this one.
pub(super) fn pci_id(d: &mut Driver, out: Out<u8>, capacity: u32, device: i32) -> Outcome {
    out.put_text(&format!("FFFE:{:02X}:00.0", d.device(device)? + 1), capacity.into())
}

pub(super) fn uuid(d: &mut Driver, out: Out<[u8; 16]>, device: i32) -> Outcome {
    out.put([d.device(device)? as u8 + 1; 16])
}

pub(super) fn total_memory(d: &mut Driver, out: Out<u64>, device: i32) -> Outcome {
    d.device(device)?;
    out.put(d.config.memory)
}

pub(super) fn can_access_peer(d: &mut Driver, out: Out<i32>, device: i32, peer: i32) -> Outcome {
    out.put((d.device(device)? != d.device(peer)? && d.config.peer).into())
}

pub(super) fn attribute(d: &mut Driver, out: Out<i32>, attribute: u32, device: i32) -> Outcome {
    d.device(device)?;
    let config = &d.config;
    let last_known = match config.version {
        ..11020 => 114,
        11020..12020 => 129,
        12020..12030 => 134,
        12030..12090 => 140,
        12090..13000 => 143,
        _ => 147,
    };
    if attribute == 0 || attribute > last_known {
        return Err(Code::INVALID_VALUE);
    }
    out.put(match attribute {
        1..=3 => 1024,                            // threads a block; block width and height
        4 => 64,                                  // block depth
        5 | 11 => i32::MAX,                       // grid width; pitch
        6 | 7 => 65535,                           // grid height and depth
        8 | 81 | 97 => 48 << 10,                  // shared memory
        10 => 32,                                 // warp size
        14 => 512,                                // texture alignment
        16 => 4,                                  // multiprocessors
        15 | 19 | 31 | 41 | 78 | 91 => 1,         // overlap, mapped host memory, unified addresses
        33 => device + 1,                         // PCI bus
        39 => 2048,                               // threads a multiprocessor
        40 => 2,                                  // copy engines
        50 => 0xFFFE,                             // PCI domain
        75 => 9,                                  // compute capability, major
        83 => config.managed.into(),              // MANAGED_MEMORY
        88 => config.pageable.into(),             // PAGEABLE_MEMORY_ACCESS
        89 => config.concurrent.into(),           // CONCURRENT_MANAGED_ACCESS
        99 => config.register.into(),             // HOST_REGISTER_SUPPORTED
        102 => config.vmm.into(),                 // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        113 => config.read_only_register.into(),  // READ_ONLY_HOST_REGISTER_SUPPORTED
        115 => config.pools.into(),               // MEMORY_POOLS_SUPPORTED
        133 => config.mps.into(),                 // MPS_ENABLED
        141 | 145 => d.has_host_handles().into(), // HOST_NUMA and HOST handles
        _ => 0,
    })
}
