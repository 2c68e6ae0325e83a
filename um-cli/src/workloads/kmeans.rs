//! `um run kmeans`: Lloyd's method. A pass is one assignment, and the centres move on the device
//! between passes, so the host never has to wait.

use std::ops::Range;
use std::path::PathBuf;

use bytemuck::{Pod, Zeroable, cast_slice};
use serde::Serialize;
use um::{Element, Error, Result};

use super::generate::{COLUMNS, blob_word};
use super::saving::{Array, Output};
use super::table::{Metric, Rows, TILE, Table, check_k, read_points};
use crate::device::kernel::{Kernel, exclusive, shared};
use crate::device::{Device, Scratch};
use crate::harness::flags::{Flags, count, size, whole_rows};
use crate::harness::{Job, Origin, Outcome, Report, Session, check_fits};

#[derive(clap::Args)]
pub struct Args {
    /// The rows to cluster: .npy, .npz, .safetensors, .fvecs, .bvecs, .fbin, .u8bin or .i8bin; a
    /// folder, a pattern or several files are one table
    #[arg(long, value_name = "FILE", num_args = 1..)]
    data: Vec<PathBuf>,
    /// The tensor of a .safetensors or .npz file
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
    /// How to measure distance
    #[arg(long, value_enum, default_value_t = Metric::L2, ignore_case = true)]
    metric: Metric,
    /// Save the `centers` and `labels` of the last assignment to a .npz file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    let file = (!args.data.is_empty()).then(|| flags.open(&args.data, args.tensor.as_deref()));
    let file = file.transpose()?;
    let (bytes, rows, columns) = match &file {
        Some(file) => (file.bytes(), file.rows() as u64, file.columns() as u64),
        None => {
            let bytes = whole_rows(args.size.unwrap_or(32 << 20), Table::GENERATED_ROW_BYTES)?;
            (bytes, bytes / Table::GENERATED_ROW_BYTES, COLUMNS)
        }
    };
    check_k(args.k, rows)?;
    let reserve = |path| Output::reserve(path, &["npz"], &Vec::from_iter(&file));
    let output = args.output.as_deref().map(reserve).transpose()?;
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
    let mut job = Kmeans::new(&session.device, table.measured_by(args.metric), &centres)?;
    if output.is_some() {
        check_fits(&session.manager, "the labels", 4 * rows)?;
        job.labels = Some(Scratch::new(&session.device, rows as usize)?);
    }
    session.passes(args.iters, |pass| {
        data.pass(&mut job)?;
        // The first pass has seen every row of a file: stop there if one is bad.
        if pass == 0 && file.is_some() { job.clusters().map(drop) } else { Ok(()) }
    })?;
    let clusters = job.clusters()?;
    if !clusters.inertia.is_finite() {
        return Err(Error::invalid("the inertia overflows float64; scale the data down"));
    }
    session.finish_then(|| {
        if let (Some(output), Some(labels)) = (output, &job.labels) {
            let (centres, labels) = (job.centres.read()?, labels.read()?);
            let array = |name, element, shape, bytes| Array { name, element, shape, bytes };
            let shapes = ([args.k as usize, columns as usize], [rows as usize]);
            output.save(&[
                array("centers", Element::F64, &shapes.0, cast_slice(&centres)),
                array("labels", Element::U32, &shapes.1, cast_slice(&labels)),
            ])?;
        }
        Ok(Outcome::Clusters(clusters))
    })
}

pub struct Kmeans {
    device: Device,
    table: Table,
    k: u64,
    centres: Scratch<f64>,
    sums: Scratch<f64>,
    /// Each row's cluster, if they are wanted.
    labels: Option<Scratch<u32>>,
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
        let mut centres = centres.to_vec();
        table.metric().prepare(&mut centres, table.columns());
        let centres = Scratch::from_slice(device, &centres)?;
        Ok(Self { device: device.clone(), table, k: k as u64, centres, sums, labels: None })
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
        let (columns, cosine) =
            (self.table.columns() as u64, self.table.metric() == Metric::Cosine);
        // SAFETY: our scratch has these sizes, and outlives the stream's work.
        unsafe {
            self.device.launch(Update { centres, k: self.k, columns, sums, cosine: cosine.into() })
        }
    }

    unsafe fn launch(&mut self, address: u64, piece: Range<usize>) -> Result<()> {
        let (centres, sums) = (self.centres.address(), self.sums.address());
        let rows = self.table.rows(address, piece);
        let labels = self.labels.as_ref().map_or(0, Scratch::address);
        // SAFETY: the caller vouches for the rows; the rest is as in `begin`.
        unsafe { self.device.launch(Assign { rows, centres, k: self.k, sums, labels }) }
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
    /// For each row of the whole table, its cluster as a `u32`; or 0.
    pub labels: u64,
}

impl Kernel for Assign {
    const NAME: &'static str = "kmeans_assign";

    fn name(&self) -> &'static str {
        if self.rows.cosine == 0 { Self::NAME } else { "kmeans_assign_cosine" }
    }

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
                |index, row| {
                    let (mut least, mut nearest) = (f64::INFINITY, 0);
                    for (cluster, centre) in centres.chunks_exact(columns).enumerate() {
                        let distance = self.rows.distance(row, centre);
                        if distance < least {
                            (least, nearest) = (distance, cluster);
                        }
                    }
                    if !least.is_finite() {
                        return false;
                    }
                    if self.labels != 0 {
                        let label = self.labels + 4 * (self.rows.first + index as u64);
                        exclusive(label, 1)[0] = nearest as u32;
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

/// Moves each centre that has rows to their mean, or for the cosine to its direction, and clears
/// the sums.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Update {
    pub centres: u64,
    pub k: u64,
    pub columns: u64,
    pub sums: u64,
    pub cosine: u64,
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
            let length = || sums[..columns].iter().map(|sum| sum * sum).sum::<f64>().sqrt();
            let divisor = if self.cosine == 0 { sums[columns] } else { length() };
            if divisor > 0.0 {
                centre.iter_mut().zip(sums).for_each(|(mean, sum)| *mean = sum / divisor);
            }
        }
        sums.fill(0.0);
    }
}
