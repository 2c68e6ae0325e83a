//! What the driver says about itself and its devices, and how long it takes to start.
//!
//! It changes no setting and allocates no managed memory.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use cudarc::driver::result;
use cudarc::driver::sys::CUdevice_attribute::*;
use um_core::backend::Backend;
use um_core::{Device, Result};

use crate::CudaBackend;
use crate::context::Gpus;
use crate::driver::{self, cu, safely, unavailable};

/// `CU_DEVICE_ATTRIBUTE_MPS_ENABLED`, which cudarc names only from CUDA 12.3 on.
const MPS_ENABLED: u32 = 133;

/// The functions that only this module calls.
const SYMBOLS: [&CStr; 2] = [c"cuDeviceGetName", c"cuDeviceGetPCIBusId"];

/// The driver, and each device that it shows to this process.
#[derive(Debug)]
pub struct Probe {
    /// The newest CUDA version that it supports, such as 12020.
    pub version: i32,
    /// The time to load and initialise it, if nothing had yet.
    pub start: Duration,
    /// By CUDA ordinal. A device that cannot be opened has the reason.
    pub devices: Vec<Result<DeviceProbe>>,
}

/// One device.
#[derive(Debug)]
pub struct DeviceProbe {
    /// The product's name.
    pub name: String,
    /// Its PCI address, by which NVML knows it.
    pub pci_id: String,
    /// Its compute capability.
    pub compute: (i32, i32),
    /// Its memory, in bytes.
    pub total_bytes: u64,
    /// What is free with one context open.
    pub free_bytes: u64,
    /// The time to create its primary context.
    pub context_start: Duration,
    /// Whether this process reaches it through the Multi-Process Service, if the driver says.
    pub mps: Option<bool>,
    /// Each capability that um cares about, and whether the device has it.
    pub capabilities: Vec<(&'static str, bool)>,
    /// The ordinals of the devices whose memory it can reach.
    pub peers: Vec<usize>,
}

/// Starts the driver, and opens each device in turn.
pub fn probe() -> Result<Probe> {
    let started = Instant::now();
    let version = driver::load()?;
    let start = started.elapsed();
    if let Some(name) = SYMBOLS.iter().find(|name| driver::symbol(name).is_none()) {
        return Err(unavailable(format!("the NVIDIA driver lacks {}", name.to_string_lossy())));
    }
    let count = safely(result::device::get_count(), "cuDeviceGetCount")? as usize;
    Ok(Probe {
        version,
        start,
        devices: (0..count).map(|ordinal| device(ordinal, count)).collect(),
    })
}

fn device(ordinal: usize, count: usize) -> Result<DeviceProbe> {
    let started = Instant::now();
    let gpus = Gpus::open(&[ordinal])?;
    let context_start = started.elapsed();
    let gpu = gpus.get(Device(0));
    let _current = gpu.context.enter()?;
    let handle = gpu.safe.cu_device();

    let (free, total) = safely(result::mem_get_info(), "cuMemGetInfo")?;
    let mut pci_id = [0u8; 32];
    // SAFETY: the length is less than the buffer's.
    unsafe { cu!(cuDeviceGetPCIBusId(pci_id.as_mut_ptr().cast(), 31, handle)) }?;
    let mut peers = Vec::new();
    for other in (0..count).filter(|other| *other != ordinal) {
        let (mut can, peer) = (0, safely(result::device::get(other as i32), "cuDeviceGet")?);
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceCanAccessPeer(&mut can, handle, peer)) }?;
        peers.extend((can != 0).then_some(other));
    }
    let has = |attribute| gpu.attribute(attribute).is_ok_and(|value| value != 0);
    let in_place = CudaBackend::new(&[ordinal]).is_ok_and(|cuda| cuda.capabilities().in_place);
    Ok(DeviceProbe {
        name: safely(result::device::get_name(handle), "cuDeviceGetName")?,
        pci_id: String::from_utf8_lossy(&pci_id).trim_end_matches('\0').into(),
        compute: safely(gpu.safe.compute_capability(), "cuDeviceGetAttribute")?,
        total_bytes: total as u64,
        free_bytes: free as u64,
        context_start,
        mps: under_mps(handle),
        capabilities: vec![
            ("virtual_memory", has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)),
            ("in_place_host_pages", in_place),
            ("host_registration", has(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)),
            ("read_only_registration", has(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)),
            ("managed_memory", has(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)),
            ("concurrent_managed_access", has(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)),
            ("pageable_memory_access", has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)),
            (
                "host_page_tables",
                has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES),
            ),
            ("integrated", has(CU_DEVICE_ATTRIBUTE_INTEGRATED)),
        ],
        peers,
    })
}

fn under_mps(device: i32) -> Option<bool> {
    type GetAttribute = unsafe extern "C" fn(*mut i32, u32, i32) -> u32;
    let (function, mut value) = (driver::symbol(c"cuDeviceGetAttribute")?, 0);
    // SAFETY: this is its signature with the enum as an integer, and the pointer is to a local.
    let code = unsafe {
        std::mem::transmute::<*mut std::ffi::c_void, GetAttribute>(function)(
            &mut value,
            MPS_ENABLED,
            device,
        )
    };
    (code == 0).then_some(value != 0)
}
