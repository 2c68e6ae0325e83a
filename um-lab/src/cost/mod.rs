//! The rates and fixed costs that turn a replay's moves into time.

mod export;
mod lane;
mod packing;
mod timeline;

use std::path::Path;

use serde::Deserialize;
use um_core::{Error, ErrorKind, Result, format_size};

pub(crate) use export::Export;
pub(crate) use timeline::{Pace, Timeline};

/// What a card's copies, remaps, faults and kernels cost. The default is [`CostModel::h200`].
#[derive(Clone, Debug, PartialEq)]
pub struct CostModel {
    pub(crate) link: Link,
    compute_rate: Option<f64>,
}

/// Rates in bytes a second and costs in seconds, named as `um bench --json` prints them.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) struct Link {
    pub to_device: f64,
    pub to_host: f64,
    pub both_ways: f64,
    pub in_place: f64,
    pub device: f64,
    pub copy_seconds: f64,
    pub remap_seconds: f64,
    pub launch_seconds: f64,
    #[serde(default = "assumed_fault_seconds")]
    pub fault_seconds: f64,
}

/// No fault was timed on the card. This is a round trip to a service thread on the simulator.
const fn assumed_fault_seconds() -> f64 {
    20e-6
}

/// Why times modelled for pages of this size say nothing about a card, if they do not.
pub(crate) fn why_no_times(page_bytes: u64) -> Option<String> {
    const LEAST_PAGE_BYTES: u64 = 2 << 20;
    (page_bytes < LEAST_PAGE_BYTES).then(|| {
        format!(
            "a card's pages are 2 MiB or more, and its price for a remap would swamp all else with \
             pages of {}; --page-size 2MiB models a card",
            format_size(page_bytes)
        )
    })
}

impl CostModel {
    /// An NVIDIA H200 on PCIe 5 x16.
    pub const fn h200() -> Self {
        let link = Link {
            to_device: 55e9,
            to_host: 55e9,
            both_ways: 99e9,
            in_place: 51e9,
            device: 4322e9,
            copy_seconds: 2.8e-6,
            remap_seconds: 65e-6,
            launch_seconds: 5e-6,
            fault_seconds: assumed_fault_seconds(),
        };
        Self { link, compute_rate: None }
    }

    /// Reads the figures of your own card from a file of what `um bench --json` prints.
    pub fn from_calibration(path: impl AsRef<Path>) -> Result<Self> {
        use std::io::Read;
        const MAX_BYTES: u64 = 16 << 20;
        let name = path.as_ref().display();
        let mut json = Vec::new();
        std::fs::File::open(&path)
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut json))
            .map_err(|cause| {
                Error::with_source(ErrorKind::InvalidInput, format!("cannot read {name}"), cause)
            })?;
        Self::parse(&json).map_err(|problem| {
            Error::invalid(format!("{name}: {problem}; make a calibration with `um bench --json`"))
        })
    }

    fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Calibration {
            link: Link,
        }
        let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
        let Calibration { link } =
            serde_json::from_slice(json).map_err(|cause| cause.to_string())?;
        for (name, rate) in [
            ("to_device", link.to_device),
            ("to_host", link.to_host),
            ("both_ways", link.both_ways),
            ("in_place", link.in_place),
            ("device", link.device),
        ] {
            check_rate(name, rate)?;
        }
        for (name, cost) in [
            ("copy_seconds", link.copy_seconds),
            ("remap_seconds", link.remap_seconds),
            ("launch_seconds", link.launch_seconds),
            ("fault_seconds", link.fault_seconds),
        ] {
            if !(0.0..=60.0).contains(&cost) {
                return Err(format!("{name} is {cost}, but must be from 0 to 60"));
            }
        }
        Ok(Self { link, compute_rate: None })
    }

    /// Sets how many bytes a second kernels get through when their data is on the device. The
    /// default is the speed of device memory.
    pub fn compute_rate(self, bytes_per_second: f64) -> Result<Self> {
        check_rate("the compute rate", bytes_per_second).map_err(Error::invalid)?;
        Ok(Self { compute_rate: Some(bytes_per_second), ..self })
    }

    pub(crate) fn compute_seconds(&self, bytes: f64) -> f64 {
        bytes / self.compute_rate.unwrap_or(self.link.device)
    }

    /// The time of work in which nothing overlaps, as when each miss stalls the kernel.
    pub(crate) fn serial_seconds(&self, work: &Work) -> f64 {
        let link = &self.link;
        self.compute_seconds(work.computed_bytes)
            + work.faults as f64 * link.fault_seconds
            + work.remaps as f64 * link.remap_seconds
            + work.copies as f64 * link.copy_seconds
            + work.bytes_to_device as f64 / link.to_device
            + work.bytes_to_host as f64 / link.to_host
    }
}

impl Default for CostModel {
    fn default() -> Self {
        Self::h200()
    }
}

fn check_rate(name: &str, rate: f64) -> Result<(), String> {
    if rate.is_finite() && rate >= 1.0 {
        return Ok(());
    }
    Err(format!("{name} is {rate}, but must be at least 1 byte a second"))
}

/// The totals of a run.
#[derive(Default)]
pub(crate) struct Work {
    pub computed_bytes: f64,
    pub faults: u64,
    pub remaps: u64,
    pub copies: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str = r#"{"cases": [], "link": {"to_device": 1e9, "to_host": 2e9, "both_ways": 3e9,
        "in_place": 4e9, "device": 5e9, "copy_seconds": 1, "remap_seconds": 2, "launch_seconds": 3}}"#;

    #[test]
    fn a_calibration_sets_every_cost() {
        let model = CostModel::parse(format!("\u{feff}{JSON}").as_bytes()).unwrap();
        let work = Work {
            computed_bytes: 5e9,
            faults: 50_000,
            remaps: 10,
            copies: 100,
            bytes_to_device: 1_000_000_000_000,
            bytes_to_host: 20_000_000_000_000,
        };
        assert!((model.serial_seconds(&work) - 11_122.0).abs() < 1e-6);
        assert_eq!(model.compute_rate(1e9).unwrap().compute_seconds(5e9), 5.0);
    }

    #[test]
    fn a_bad_calibration_names_its_fault() {
        for (from, to, problem) in [
            ("\"link\"", "\"lynx\"", "missing field `link`"),
            ("2e9", "0", "to_host is 0"),
            ("\"copy_seconds\": 1", "\"copy_seconds\": -1", "copy_seconds is -1"),
            ("}}", "", "line 2"),
        ] {
            let error = CostModel::parse(JSON.replace(from, to).as_bytes()).unwrap_err();
            assert!(error.contains(problem), "{error}");
        }
    }
}
