//! The figures of each case, whether they meet its targets, and its row of the table.

use serde::Serialize;
use um::{Result, format_size};

use super::baselines::Baselines;
use super::cases::Target;
use super::link::Link;
use super::trial::Timing;
use crate::output::duration;

#[derive(Serialize)]
pub struct Report {
    pub backend: &'static str,
    pub device: String,
    pub budget_bytes: u64,
    pub link: Link,
    pub cases: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    name: &'static str,
    #[serde(flatten)]
    figures: Figures,
    targets: Vec<Verdict>,
    /// The time that the case took in all, with its baselines and its data.
    elapsed_seconds: f64,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Figures {
    Paging(Paging),
    Latency { seconds: f64 },
    Overhead { data_bytes: u64, device_bytes: u64, host_bytes: u64, held_over_data: f64 },
    Failed { error: String },
}

#[derive(Serialize)]
pub struct Paging {
    pub data_bytes: u64,
    pub budget_bytes: u64,
    pub page_bytes: u64,
    #[serde(flatten)]
    pub timing: Timing,
    #[serde(flatten)]
    pub floor: Floor,
    #[serde(rename = "baseline_seconds")]
    pub baselines: Baselines,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub k: Option<u64>,
}

#[derive(Serialize)]
pub struct Floor {
    floor_seconds: f64,
    over_floor: f64,
    /// The least time that the link needs.
    transfer_seconds: f64,
    resident_bytes_per_second: f64,
}

impl Floor {
    pub fn new(bytes: usize, timing: &Timing, resident: f64, transfer: f64) -> Self {
        let floor_seconds = resident.max(transfer);
        Self {
            floor_seconds,
            over_floor: timing.seconds / floor_seconds,
            transfer_seconds: transfer,
            resident_bytes_per_second: bytes as f64 / resident,
        }
    }
}

#[derive(Serialize)]
struct Verdict {
    target: String,
    value: f64,
    met: bool,
}

impl Verdict {
    fn new(target: Target, figures: &Figures) -> Option<Self> {
        let at_most = |bound, value, target| Some(Self { target, value, met: value <= bound });
        let faster = |bound, paging: &Paging, baseline: Option<f64>, than| {
            let value = baseline? / paging.timing.seconds;
            Some(Self { target: format!("{bound}× {than}"), value, met: value >= bound })
        };
        match (target, figures) {
            (Target::OverFloor(bound), Figures::Paging(paging)) => {
                at_most(bound, paging.floor.over_floor, format!("{bound:.2}× floor"))
            }
            (Target::FasterThanDoubleBuffering(bound), Figures::Paging(paging)) => {
                faster(bound, paging, paging.baselines.double_buffered, "as fast as double")
            }
            (Target::FasterThanInPlace(bound), Figures::Paging(paging)) => {
                faster(bound, paging, paging.baselines.in_place, "as fast as in place")
            }
            (Target::OverUnpacked(bound), Figures::Paging(paging)) => {
                let value = paging.timing.seconds / paging.baselines.unpacked?;
                at_most(bound, value, format!("{bound:.2}× packing off"))
            }
            (Target::AtMost(bound), &Figures::Latency { seconds }) => {
                at_most(bound, seconds, duration(bound))
            }
            (Target::AtMost(bound), &Figures::Overhead { held_over_data, .. }) => {
                at_most(bound, held_over_data, format!("{bound}×"))
            }
            _ => None,
        }
    }
}

fn rate(bytes_per_second: f64) -> String {
    format!("{:.1}", bytes_per_second / 1e9)
}

impl Report {
    /// The lines above the rows.
    pub fn heading(&self) -> String {
        let Self { backend, device, link, .. } = self;
        let mut text =
            format!("{backend} on {device}, budget {}\n", format_size(self.budget_bytes));
        text += &match *backend {
            "sim" => {
                format!("GB/s: memcpy {}, kernel {}\n", rate(link.to_device), rate(link.device))
            }
            _ => format!(
                "GB/s: to device {}, to host {}, both ways {}, in place {}, device {}\n\
                 fixed costs: copy {}, remap {}, launch {}\n",
                rate(link.to_device),
                rate(link.to_host),
                rate(link.both_ways),
                rate(link.in_place),
                rate(link.device),
                duration(link.copy_seconds),
                duration(link.remap_seconds),
                duration(link.launch_seconds),
            ),
        };
        text +=
            "\nTimes are milliseconds a steady pass; in and out are the bytes that it copies.\n";
        let titles =
            ["data", "um", "floor", "× floor", "resident", "double", "in place", "in", "out"];
        text + &columns("case", titles.map(String::from)) + "\n"
    }
}

fn columns(name: &str, cells: [String; 9]) -> String {
    let widths = [11, 9, 9, 9, 10, 9, 10, 12, 12];
    let cells = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}"));
    format!("{name:<17}{}", cells.collect::<String>())
}

impl Row {
    pub fn new(
        name: &'static str,
        figures: Result<Figures>,
        targets: &[Target],
        elapsed_seconds: f64,
    ) -> Self {
        let figures = figures.unwrap_or_else(|error| Figures::Failed { error: error.to_string() });
        let targets = targets.iter().filter_map(|&target| Verdict::new(target, &figures)).collect();
        Self { name, figures, targets, elapsed_seconds }
    }

    pub fn failed(&self) -> bool {
        matches!(self.figures, Figures::Failed { .. })
    }

    pub fn line(&self) -> String {
        let name = self.name;
        let mut line = match &self.figures {
            Figures::Paging(paging) => paging.line(name),
            Figures::Latency { seconds } => format!("{name:<17}{} each", duration(*seconds)),
            Figures::Overhead { data_bytes, held_over_data, .. } => {
                format!("{name:<17}{held_over_data:.3}× their {}", format_size(*data_bytes))
            }
            Figures::Failed { error } => format!("{name:<17}FAILED: {error}"),
        };
        for Verdict { target, met, .. } in &self.targets {
            line += &format!("  [{target}: {}]", if *met { "met" } else { "MISSED" });
        }
        line + "\n"
    }
}

impl Paging {
    fn line(&self, name: &str) -> String {
        let Self { timing, floor, baselines, .. } = self;
        let time = |seconds: Option<f64>| seconds.map_or("-".into(), |s| format!("{:.2}", s * 1e3));
        let cells = [
            format_size(self.data_bytes),
            time(Some(timing.seconds)),
            time(Some(floor.floor_seconds)),
            format!("{:.3}", floor.over_floor),
            time(baselines.resident),
            time(baselines.double_buffered),
            time(baselines.in_place),
            format_size(timing.bytes_to_device),
            format_size(timing.bytes_to_host),
        ];
        let mut line = columns(name, cells);
        if let Some(k) = self.k {
            line += &format!("  K={k}");
        }
        if baselines.demand_paged.is_some() {
            line += &format!("  demand paging {}", time(baselines.demand_paged));
        }
        if baselines.unpacked.is_some() {
            line += &format!("  packing off {}", time(baselines.unpacked));
        }
        line
    }
}
