//! The report for people.

use um::format_size;

use super::findings::{Facts, Report};
use crate::output::duration;

const UNKNOWN: &str = "unknown";

pub fn row(label: &str, value: &str) -> String {
    format!("  {label:<22} {value}\n")
}

fn switch(state: Option<bool>) -> &'static str {
    state.map_or(UNKNOWN, |on| if on { "on" } else { "off" })
}

fn list(items: impl Iterator<Item = String>) -> String {
    Some(items.collect::<Vec<_>>().join(", "))
        .filter(|all| !all.is_empty())
        .unwrap_or("none".into())
}

impl Report {
    pub fn text(&self) -> String {
        let selected = self.selected_backend.unwrap_or("none");
        let mut text = format!("Back end: {selected}, because {}\n", self.selected_because);
        for backend in &self.backends {
            let state = if backend.available { "available" } else { "unavailable" };
            text += &row(&backend.name, &format!("{state}: {}", backend.reason));
        }

        text += "\nDriver\n";
        let driver = &self.driver;
        let init = driver.init_seconds.map(duration);
        for (label, value) in [
            ("version", &driver.version),
            ("CUDA", &driver.cuda_version),
            ("initialisation", &init),
            ("problem", &driver.error),
        ] {
            text.extend(value.iter().map(|value| row(label, value)));
        }
        for card in &self.devices {
            text += &format!("\nDevice {}\n", card.ordinal);
            text.extend(card.error.iter().map(|why| row("problem", why)));
            text.extend(card.facts.iter().map(device));
        }

        if let Some(link) = self.link {
            text += "\nLink of device 0, measured\n";
            for (label, rate) in [
                ("to the device", link.to_device),
                ("to the host", link.to_host),
                ("both ways at once", link.both_ways),
                ("read in place", link.in_place),
            ] {
                text += &row(label, &format!("{:.1} GB/s", rate / 1e9));
            }
        }
        text.extend(
            self.link_error.iter().map(|why| format!("\nThe link was not measured: {why}\n")),
        );
        if !self.advice.is_empty() {
            text += "\nAdvice\n";
            text.extend(self.advice.iter().map(|line| format!("  - {line}\n")));
        }
        text
    }
}

fn device(facts: &Facts) -> String {
    let settings = &facts.settings;
    let capabilities = |wanted: bool| {
        let chosen = facts.capabilities.iter().filter(|(_, has)| **has == wanted);
        list(chosen.map(|(name, _)| name.replace('_', " ")))
    };
    let pcie = settings.pcie.map_or(UNKNOWN.into(), |link| {
        let most = format!("{} x{}", link.max_generation, link.max_width);
        format!("generation {} x{} (at most {most})", link.generation, link.width)
    });
    let mut power = settings.power_state.map_or(UNKNOWN.into(), |state| format!("P{state}"));
    if let (Some(now), Some(limit)) = (settings.power_watts, settings.power_limit_watts) {
        power += &format!(", {now:.0} of {limit:.0} W");
    }
    let (free, total) = (format_size(facts.free_bytes), format_size(facts.total_bytes));
    [
        row("name", &format!("{}, compute capability {}", facts.name, facts.compute_capability)),
        row("memory", &format!("{free} free of {total}")),
        row("context creation", &duration(facts.context_seconds)),
        row("persistence mode", switch(settings.persistence_mode)),
        row("power state", &power),
        row("MIG", switch(settings.mig)),
        row("MPS", switch(facts.mps)),
        row("PCIe", &format!("{}, {pcie}", facts.pci_id)),
        row("peers", &list(facts.peers.iter().map(usize::to_string))),
        row("has", &capabilities(true)),
        row("lacks", &capabilities(false)),
    ]
    .concat()
}
