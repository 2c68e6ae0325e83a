//! The settings that only NVIDIA's management library knows. Any of them may be unknown: the
//! library is often missing from containers, and answers less under WSL and MIG.

use nvml_wrapper::Nvml;
use serde::Serialize;

pub struct Management(Option<Nvml>);

#[derive(Default, Serialize)]
pub struct Settings {
    pub persistence_mode: Option<bool>,
    /// From 0, the fastest, to 15.
    pub power_state: Option<u32>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    pub mig: Option<bool>,
    pub pcie: Option<Pcie>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Pcie {
    pub generation: u32,
    pub width: u32,
    pub max_generation: u32,
    pub max_width: u32,
}

impl Pcie {
    fn of(device: &nvml_wrapper::Device) -> Option<Self> {
        Some(Self {
            generation: device.current_pcie_link_gen().ok()?,
            width: device.current_pcie_link_width().ok()?,
            max_generation: device.max_pcie_link_gen().ok()?,
            max_width: device.max_pcie_link_width().ok()?,
        })
    }

    /// What its lanes carry each way at the top generation, in bytes a second, before packet overhead.
    pub fn raw_rate(self) -> f64 {
        let lane = match self.max_generation {
            ..=2 => 0.25e9 * f64::from(self.max_generation),
            later => 0.985e9 * 2f64.powf(f64::from(later - 3)),
        };
        lane * f64::from(self.width)
    }
}

impl Management {
    pub fn open() -> Self {
        Self(Nvml::init().ok())
    }

    pub fn driver_version(&self) -> Option<String> {
        self.0.as_ref()?.sys_driver_version().ok()
    }

    /// Looks the device up by its address, since NVML and CUDA number devices differently.
    pub fn settings(&self, pci_id: &str) -> Settings {
        let found = self.0.as_ref().and_then(|nvml| nvml.device_by_pci_bus_id(pci_id).ok());
        let Some(device) = found else { return Settings::default() };
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1e3;
        Settings {
            persistence_mode: device.is_in_persistent_mode().ok(),
            power_state: device.performance_state().ok().map(|s| s.as_c()).filter(|n| *n <= 15),
            power_watts: device.power_usage().ok().map(watts),
            power_limit_watts: device.enforced_power_limit().ok().map(watts),
            mig: match device.mig_mode() {
                Err(nvml_wrapper::error::NvmlError::NotSupported) => Some(false),
                mode => mode.ok().map(|mode| mode.current != 0),
            },
            pcie: Pcie::of(&device),
        }
    }
}
