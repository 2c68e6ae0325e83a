//! Gathering the facts. Each part that cannot be had leaves its reason in place of it.

use std::collections::BTreeMap;

use serde::Serialize;
use um::{Backend, Manager, Result};
use um_cuda::DeviceProbe;

use super::nvml::{Management, Settings};
use super::{advice, builder};
use crate::commands::bench::{self, Link};

/// Enough for the link's full rate, and measured in a fraction of a second.
const LINK_BYTES: u64 = 256 << 20;

#[derive(Serialize)]
pub struct Report {
    pub selected_backend: Option<&'static str>,
    pub selected_because: String,
    pub backends: Vec<Availability>,
    pub driver: Driver,
    pub devices: Vec<Card>,
    /// Of device 0.
    pub link: Option<Link>,
    pub link_error: Option<String>,
    pub advice: Vec<String>,
}

#[derive(Serialize)]
pub struct Availability {
    pub name: String,
    pub available: bool,
    pub reason: String,
}

#[derive(Default, Serialize)]
pub struct Driver {
    pub version: Option<String>,
    pub cuda_version: Option<String>,
    pub init_seconds: Option<f64>,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Card {
    pub ordinal: usize,
    pub error: Option<String>,
    #[serde(flatten)]
    pub facts: Option<Facts>,
}

#[derive(Serialize)]
pub struct Facts {
    pub name: String,
    pub pci_id: String,
    pub compute_capability: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub context_seconds: f64,
    pub mps: Option<bool>,
    pub capabilities: BTreeMap<&'static str, bool>,
    pub peers: Vec<usize>,
    #[serde(flatten)]
    pub settings: Settings,
}

impl Facts {
    fn new(probe: DeviceProbe, management: &Management) -> Self {
        Self {
            settings: management.settings(&probe.pci_id),
            name: probe.name,
            pci_id: probe.pci_id,
            compute_capability: format!("{}.{}", probe.compute.0, probe.compute.1),
            total_bytes: probe.total_bytes,
            free_bytes: probe.free_bytes,
            context_seconds: probe.context_start.as_secs_f64(),
            mps: probe.mps,
            capabilities: probe.capabilities.into_iter().collect(),
            peers: probe.peers,
        }
    }

    pub fn has(&self, capability: &str) -> bool {
        self.capabilities[capability]
    }
}

impl Report {
    pub fn gather() -> Self {
        // The order matters. Anything else would wake the driver before it is timed, and an idle
        // card reports a slower link and a lower power state than it works at.
        let probe = um_cuda::probe();
        // Starting a back end allocates nothing. The budget keeps `UM_BUDGET` out of the answer.
        let started = [Backend::Cuda, Backend::CudaManaged, Backend::Sim]
            .map(|backend| (backend, builder().backend(backend).budget(64 << 20).build()));
        let first = probe.as_ref().ok().and_then(|probe| probe.devices.first()?.as_ref().ok());
        let gpu = started[..2].iter().find_map(|(_, manager)| manager.as_ref().ok());
        let link = gpu.zip(first).map(|(manager, device)| measure(manager, device.free_bytes));
        let management = Management::open();

        let mut driver = Driver { version: management.driver_version(), ..Driver::default() };
        let mut devices = Vec::new();
        match probe {
            Ok(probe) => {
                let (major, minor) = (probe.version / 1000, probe.version % 1000 / 10);
                driver.cuda_version = Some(format!("{major}.{minor}"));
                driver.init_seconds = Some(probe.start.as_secs_f64());
                devices.extend(probe.devices.into_iter().enumerate().map(|(ordinal, device)| {
                    Card {
                        ordinal,
                        error: device.as_ref().err().map(ToString::to_string),
                        facts: device.ok().map(|device| Facts::new(device, &management)),
                    }
                }));
            }
            Err(why) => driver.error = Some(why.to_string()),
        }
        let (selected_backend, selected_because) = selection();
        let mut report = Self {
            selected_backend,
            selected_because,
            backends: started.iter().map(availability).collect(),
            driver,
            devices,
            link_error: link.as_ref().and_then(|link| Some(link.as_ref().err()?.to_string())),
            link: link.and_then(Result::ok),
            advice: Vec::new(),
        };
        report.advice = advice::for_report(&report);
        report
    }

    pub fn offers(&self, backend: &str) -> bool {
        self.backends.iter().any(|entry| entry.name == backend && entry.available)
    }
}

fn measure(manager: &Manager, free_bytes: u64) -> Result<Link> {
    let room = LINK_BYTES.min(free_bytes / 8).min(manager.host_limit() / 2);
    bench::measure_link(manager, 1 << room.max(1 << 20).ilog2())
}

fn availability((backend, started): &(Backend, Result<Manager>)) -> Availability {
    let reason = match (backend, started) {
        (_, Err(why)) => why.to_string(),
        (Backend::Cuda, _) => "device 0 can map its memory at addresses of our choice".into(),
        (Backend::CudaManaged, _) => "device 0 has managed memory; used only when named".into(),
        _ => "it needs no GPU".into(),
    };
    Availability { name: backend.to_string(), available: started.is_ok(), reason }
}

/// The back end that a program gets when it names none.
fn selection() -> (Option<&'static str>, String) {
    let named = std::env::var("UM_BACKEND").ok().and_then(|name| name.parse().ok());
    match builder().build_explained() {
        Err(why) => (None, why.to_string()),
        Ok((manager, passed_over)) => {
            let because = match passed_over {
                Some(why) => why.to_string(),
                None if named.is_some_and(|named: Backend| named != Backend::Auto) => {
                    "UM_BACKEND names it".into()
                }
                None => "it is the default wherever it can start".into(),
            };
            (Some(manager.backend()), because)
        }
    }
}
