//! One computation over the benchmarks' data, timed in steady passes and checked, however its
//! kernels reach that data. It leaves the data as it found it.

use rayon::prelude::*;
use serde::Serialize;
use um::{Error, ErrorKind, Manager, Result, Stats};

use super::host::word;
use crate::device::Device;
use crate::harness::{Job, check_total};
use crate::workloads::gather::Gather;
use crate::workloads::generate::{COLUMNS, random, zipf_pick};
use crate::workloads::kmeans::{Clusters, Kmeans};
use crate::workloads::sweep::Sweep;
use crate::workloads::table::Table;

#[derive(Clone, Copy, PartialEq)]
pub enum Picks {
    Uniform,
    /// Zipf's law, with the most frequent rows first.
    Zipf,
    /// Zipf's law, with the frequent rows anywhere.
    ScatteredZipf,
    /// The uniform picks in the order of their rows, which spares the GPU's address translation.
    Sorted,
}

impl Picks {
    pub fn draw(self, count: usize, rows: u64) -> Vec<u64> {
        let pick = |index| match self {
            Self::Uniform | Self::Sorted => zipf_pick(1, index as u64, rows, 0.0),
            Self::Zipf => zipf_pick(1, index as u64, rows, 1.0),
            Self::ScatteredZipf => random(2, zipf_pick(1, index as u64, rows, 1.0)) % rows,
        };
        let mut picks: Vec<u64> = (0..count).into_par_iter().map(pick).collect();
        if self == Self::Sorted {
            picks.par_sort_unstable();
        }
        picks
    }
}

/// How many passes to run before the clock starts, and after.
#[derive(Clone, Copy)]
pub struct Passes {
    pub warm: u64,
    pub timed: u64,
}

/// Figures for one steady pass.
#[derive(Serialize)]
pub struct Timing {
    pub seconds: f64,
    /// Of every pass, the warm-up included.
    pub pass_seconds: Vec<f64>,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
}

/// Queues one pass of a job.
pub type Pass<'a> = &'a mut dyn FnMut(&mut dyn Job) -> Result<()>;

pub struct Trial {
    pub bytes: usize,
    work: Work,
}

enum Work {
    Sweep {
        add: u32,
        sum: u64,
    },
    Gather {
        picks: Vec<u64>,
        sum: u64,
    },
    /// The first way to run it sets the outcome that the others must have after as many passes.
    Kmeans {
        k: u64,
        reference: Option<Clusters>,
    },
}

fn sum_of(words: std::ops::Range<u64>) -> u64 {
    words.map(|index| u64::from(word(index))).sum()
}

impl Trial {
    /// `sum` is that of the data's words.
    pub fn sweep(bytes: usize, sum: u64, write: bool) -> Self {
        Self { bytes, work: Work::Sweep { add: write.into(), sum } }
    }

    pub fn gather(bytes: usize, picks: Vec<u64>) -> Self {
        const WORDS: u64 = Gather::ROW_BYTES / 4;
        let sums = picks.par_iter().map(|row| sum_of(row * WORDS..(row + 1) * WORDS));
        let sum = sums.reduce(|| 0, u64::wrapping_add);
        Self { bytes, work: Work::Gather { picks, sum } }
    }

    pub fn kmeans(bytes: usize, k: u64) -> Self {
        Self { bytes, work: Work::Kmeans { k, reference: None } }
    }

    /// Runs the passes back to back. `manager` is the one whose traffic to count.
    pub fn time(
        &mut self,
        device: &Device,
        passes: Passes,
        manager: Option<&Manager>,
        pass: Pass,
    ) -> Result<Timing> {
        let count = passes.warm + passes.timed;
        let mut run = |job: &mut dyn Job| steady(device, passes, manager, &mut || pass(job));
        match &mut self.work {
            &mut Work::Sweep { add, sum } => {
                let mut job = Sweep::new(device, add)?;
                let timing = run(&mut job)?;
                let after =
                    |passes: u64| sum.wrapping_add(passes * u64::from(add) * self.bytes as u64 / 4);
                check_total(job.total()?, (0..count).map(after).fold(0, u64::wrapping_add))?;
                if add != 0 {
                    // This pass also reads what the last one wrote.
                    let mut undo = Sweep::new(device, (count as u32).wrapping_neg())?;
                    pass(&mut undo)?;
                    check_total(undo.total()?, after(count))?;
                }
                Ok(timing)
            }
            Work::Gather { picks, sum } => {
                let mut job = Gather::new(device, picks.len())?;
                job.pick(picks)?;
                let timing = run(&mut job)?;
                check_total(job.total()?, sum.wrapping_mul(count)).map(|()| timing)
            }
            Work::Kmeans { k, reference } => {
                let values = (0..*k * COLUMNS).map(|index| f32::from_bits(word(index)).into());
                let mut job =
                    Kmeans::new(device, Table::generated(device)?, &Vec::from_iter(values))?;
                let timing = run(&mut job)?;
                let found = job.clusters()?;
                let rows = self.bytes as u64 / Table::GENERATED_ROW_BYTES;
                check_total(found.counts.iter().sum(), rows)?;
                // Sums are exact up to 2^29 rows a cluster, so only the inertia depends on order.
                let expected = reference.get_or_insert_with(|| found.clone());
                let close = (found.inertia / expected.inertia - 1.0).abs() < 1e-9;
                if !close || found.counts != expected.counts {
                    let message = format!("wrong result: {found:?}, and should be {expected:?}");
                    return Err(Error::new(ErrorKind::Kernel, message));
                }
                Ok(timing)
            }
        }
    }
}

fn steady(
    device: &Device,
    passes: Passes,
    manager: Option<&Manager>,
    pass: &mut dyn FnMut() -> Result<()>,
) -> Result<Timing> {
    let mut marks = vec![device.mark()?];
    let mut run = |count| -> Result<Stats> {
        for _ in 0..count {
            pass()?;
            marks.push(device.mark()?);
        }
        Ok(manager.map(Manager::stats).unwrap_or_default())
    };
    let (before, after) = (run(passes.warm)?, run(passes.timed)?);
    let pass_seconds = device.intervals(&marks)?;
    Ok(Timing {
        seconds: pass_seconds[passes.warm as usize..].iter().sum::<f64>() / passes.timed as f64,
        pass_seconds,
        bytes_to_device: (after.bytes_to_device - before.bytes_to_device) / passes.timed,
        bytes_to_host: (after.bytes_to_host - before.bytes_to_host) / passes.timed,
    })
}
