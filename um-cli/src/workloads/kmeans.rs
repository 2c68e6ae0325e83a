//! `um run kmeans`: Lloyd's method. A pass is one assignment, and the centres move on the device
//! between passes, so the host never has to wait.

use std::ops::Range;
use std::path::PathBuf;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use um::{Dataset, Error, Result};

use super::generate::{COLUMNS, blob_word};
use super::table::{Rows, TILE, Table, check_k, read_points, squared_distance};
use crate::device::kernel::{Kernel, exclusive, shared};
use crate::device::{Device, Scratch};
use crate::harness::flags::{Flags, count, size, whole_rows};
use crate::harness::{Job, Origin, Outcome, Report, Session, check_fits};

#[derive(clap::Args)]
pub struct Args {
    /// The rows to cluster: .npy, .fvecs, .bvecs, .fbin or .safetensors
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The tensor of a .safetensors file
    #[arg(long, value_name = "NAME", requires = "data")]
    tensor: Option<String>,
    /// Generate this much data instead [default: 32MiB]
    #[arg(long, conflicts_with_all = ["data", "tensor"], value_parser = size)]
    size: Option<u64>,
    /// How many clusters to form
    #[arg(short, long, default_value_t = 8, value_parser = count::<u32>)]
    k: u32,
    /// How many assignments to make
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = count::<u64>)]
    iters: u64,
}

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    let file = args.data.as_ref().map(|path| Dataset::open(path, args.tensor.as_deref()));
    let file = file.transpose()?;
    let (bytes, rows, columns) = match &file {
        Some(file) => (file.bytes(), file.rows() as u64, file.columns() as u64),
        None => {
            let bytes = whole_rows(args.size.unwrap_or(32 << 20), Table::GENERATED_ROW_BYTES)?;
            (bytes, bytes / Table::GENERATED_ROW_BYTES, COLUMNS)
        }
    };
    check_k(args.k, rows)?;
    args.data.iter().try_for_each(|path| flags.protect(path))?;
    let values = u64::from(args.k) * columns;

    let origin = if file.is_some() { Origin::File } else { Origin::generated(args.size) };
    let mut session = Session::start(flags, bytes, origin)?;
    check_fits(&session.manager, "the centres and their sums", values.saturating_mul(32))?;
    let (mut data, table, centres) = match &file {
        Some(file) => {
            let centres = read_points(file, 0..args.k as usize)?;
            (session.open(file)?, Table::of_file(&session.device, file)?, centres)
        }
        None => {
            let word = |index| blob_word(flags.seed, index);
            let centres = (0..values).map(|index| f32::from_bits(word(index)).into()).collect();
            (session.generate(bytes, word)?, Table::generated(&session.device)?, centres)
        }
    };
    let mut job = Kmeans::new(&session.device, table, &centres)?;
    session.passes(args.iters, |pass| {
        data.pass(&mut job)?;
        // The first pass has seen every row of a file: stop there if one is bad.
        if pass == 0 && file.is_some() { job.clusters().map(drop) } else { Ok(()) }
    })?;
    let clusters = job.clusters()?;
    if !clusters.inertia.is_finite() {
        return Err(Error::invalid("the inertia overflows float64; scale the data down"));
    }
    session.finish(Outcome::Clusters(clusters))
}

pub struct Kmeans {
    device: Device,
    table: Table,
    k: u64,
    centres: Scratch<f64>,
    sums: Scratch<f64>,
}

/// The outcome of one assignment.
#[derive(Clone, Debug, Serialize)]
pub struct Clusters {
    pub counts: Vec<u64>,
    pub inertia: f64,
}

impl Kmeans {
    /// `centres` holds one or more rows to start from.
    pub fn new(device: &Device, table: Table, centres: &[f64]) -> Result<Self> {
        let k = centres.len() / table.columns();
        let sums = Scratch::from_slice(device, &vec![0.0; k * (table.columns() + 2)])?;
        let centres = Scratch::from_slice(device, centres)?;
        Ok(Self { device: device.clone(), table, k: k as u64, centres, sums })
    }

    /// Waits for the last pass, and fails if the data was bad.
    pub fn clusters(&self) -> Result<Clusters> {
        self.table.check()?;
        let (sums, columns) = (self.sums.read()?, self.table.columns());
        let clusters = || sums.chunks_exact(columns + 2);
        Ok(Clusters {
            counts: clusters().map(|sums| sums[columns] as u64).collect(),
            inertia: clusters().map(|sums| sums[columns + 1]).sum(),
        })
    }
}

impl Job for Kmeans {
    fn row_bytes(&self) -> usize {
        self.table.row_bytes()
    }

    // Before the first pass every cluster is empty, and keeps its centre.
    fn begin(&mut self) -> Result<()> {
        let (centres, sums) = (self.centres.address(), self.sums.address());
        let columns = self.table.columns() as u64;
        // SAFETY: our scratch has these sizes, and outlives the stream's work.
        unsafe { self.device.launch(Update { centres, k: self.k, columns, sums }) }
    }

    unsafe fn launch(&mut self, address: u64, piece: Range<usize>) -> Result<()> {
        let (centres, sums) = (self.centres.address(), self.sums.address());
        let rows = self.table.rows(address, piece);
        // SAFETY: the caller vouches for the rows; the rest is as in `begin`.
        unsafe { self.device.launch(Assign { rows, centres, k: self.k, sums }) }
    }
}

/// Adds each row to the sums of the nearest of `k` centres. A cluster's sums are one for each
/// column, then its count, then its inertia.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Assign {
    pub rows: Rows,
    pub centres: u64,
    pub k: u64,
    pub sums: u64,
}

impl Kernel for Assign {
    const NAME: &'static str = "kmeans_assign";

    fn blocks(&self, _processors: u64) -> u64 {
        self.rows.count.div_ceil(TILE)
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        let columns = self.rows.columns as usize;
        // SAFETY: the caller vouches for the fields.
        unsafe {
            let centres: &[f64] = shared(self.centres, self.k * self.rows.columns);
            let sums: &mut [f64] = exclusive(self.sums, self.k * (self.rows.columns + 2));
            self.rows.each(
                #[inline(always)]
                |_, row| {
                    let (mut least, mut nearest) = (f64::INFINITY, 0);
                    for (cluster, centre) in centres.chunks_exact(columns).enumerate() {
                        let distance = squared_distance(row, centre);
                        if distance < least {
                            (least, nearest) = (distance, cluster);
                        }
                    }
                    if !least.is_finite() {
                        return false;
                    }
                    let sums = &mut sums[nearest * (columns + 2)..];
                    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                    sums[columns] += 1.0;
                    sums[columns + 1] += least;
                    true
                },
            );
        }
    }
}

/// Moves each centre that has rows to their mean, and clears the sums.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Update {
    pub centres: u64,
    pub k: u64,
    pub columns: u64,
    pub sums: u64,
}

impl Kernel for Update {
    const NAME: &'static str = "kmeans_update";

    fn blocks(&self, _processors: u64) -> u64 {
        self.k
    }

    unsafe fn simulate(&self) {
        let columns = self.columns as usize;
        // SAFETY: the caller vouches for the fields.
        let (centres, sums): (&mut [f64], &mut [f64]) = unsafe {
            let sums = exclusive(self.sums, self.k * (self.columns + 2));
            (exclusive(self.centres, self.k * self.columns), sums)
        };
        for (centre, sums) in centres.chunks_exact_mut(columns).zip(sums.chunks_exact(columns + 2))
        {
            if sums[columns] > 0.0 {
                centre.iter_mut().zip(sums).for_each(|(mean, sum)| *mean = sum / sums[columns]);
            }
        }
        sums.fill(0.0);
    }
}
