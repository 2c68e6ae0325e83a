//! What `um run` prints: a JSON object for scripts, or a table for people.

use std::fmt::Write;

use serde::Serialize;
use um::{Result, format_size};
use um_exec::{Counts, Waited};

use super::check_total;
use crate::output::duration;
use crate::workloads::bfs::{Reached, Searches};
use crate::workloads::kmeans::Clusters;

/// The most items of a list that the table shows.
const SHOWN: usize = 16;

#[derive(Serialize)]
pub struct Report {
    pub backend: &'static str,
    pub policy: String,
    pub budget_bytes: u64,
    pub page_bytes: u64,
    pub data_bytes: u64,
    pub seconds: f64,
    pub pass_seconds: Vec<f64>,
    pub result: Outcome,
    pub stats: Counts,
    pub waits: Waited,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Outcome {
    Neighbors { neighbors: Vec<Vec<u64>>, distances: Vec<Vec<f64>> },
    Clusters(Clusters),
    Checksum { checksum: u64 },
    Searches(Searches),
}

impl Outcome {
    /// Fails unless the device's `total` is what the host worked out.
    pub fn checksum(total: u64, expected: u64) -> Result<Self> {
        check_total(total, expected).map(|()| Self::verified(total))
    }

    /// The checksum keeps the 53 bits that every JSON reader can hold.
    pub fn verified(total: u64) -> Self {
        Self::Checksum { checksum: total % (1 << 53) }
    }
}

fn list<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    let mut shown: Vec<_> = items.iter().take(SHOWN).map(show).collect();
    if items.len() > SHOWN {
        shown.push(format!("and {} more (see --json)", items.len() - SHOWN));
    }
    shown.join(", ")
}

impl Report {
    pub fn table(&self) -> String {
        let mut text = String::new();
        let mut line = |name: &str, value: String| _ = writeln!(text, "{name:<15}{value}");
        let stats = &self.stats;
        let estimate = if self.backend == "cuda-managed" { " (an estimate)" } else { "" };
        line("back end", self.backend.into());
        line("policy", self.policy.clone());
        line("data", format_size(self.data_bytes));
        line("budget", format_size(self.budget_bytes));
        line("page size", format_size(self.page_bytes));
        line("time", duration(self.seconds));
        line("passes", list(&self.pass_seconds, |&seconds| duration(seconds)));
        line("faults", stats.faults.to_string());
        line("prefetches", format!("{} ({} unused)", stats.prefetches, stats.prefetches_wasted));
        line("evictions", stats.evictions.to_string());
        line("to device", format_size(stats.bytes_to_device));
        line("to host", format_size(stats.bytes_to_host));
        if stats.bytes_to_disk > 0 {
            line("to disk", format_size(stats.bytes_to_disk));
            line("from disk", format_size(stats.bytes_from_disk));
        }
        let [host, device] = [self.waits.host_seconds, self.waits.device_seconds].map(duration);
        line("waited", format!("{host} in calls, {device} on the device"));
        if stats.packs > 0 {
            let [link, device] =
                [stats.bytes_saved_on_link, stats.bytes_saved_on_device].map(format_size);
            line("packing saved", format!("{link} of copies, and {device} on the device"));
        }
        line("peak resident", format_size(stats.peak_resident_bytes) + estimate);
        match &self.result {
            Outcome::Checksum { checksum } => line("checksum", format!("{checksum} (verified)")),
            Outcome::Clusters(Clusters { counts, inertia }) => {
                line("counts", list(counts, u64::to_string));
                line("inertia", format!("{inertia:.6e}"));
            }
            Outcome::Searches(Searches { vertices, edges, searches }) => {
                line("graph", format!("{vertices} vertices, {edges} edges"));
                for Reached { source, reached, levels } in searches.iter().take(SHOWN) {
                    let depth = levels.len() - 1;
                    line(
                        "search",
                        format!("from {source}: {reached} reached, to depth {depth} (verified)"),
                    );
                }
                if searches.len() > SHOWN {
                    line("", format!("and {} more (see --json)", searches.len() - SHOWN));
                }
            }
            Outcome::Neighbors { neighbors, .. } => {
                for (query, rows) in neighbors.iter().enumerate().take(SHOWN) {
                    line(&format!("query {query}"), list(rows, u64::to_string));
                }
                if neighbors.len() > SHOWN {
                    line("", format!("and {} more queries (see --json)", neighbors.len() - SHOWN));
                }
            }
        }
        text
    }
}
