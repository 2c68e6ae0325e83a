//! `um run knn`: exact nearest neighbours. A pass answers one batch of queries.

use std::ops::Range;
use std::path::PathBuf;

use bytemuck::{Pod, Zeroable, cast_slice};
use um::{Element, Error, Result};

use super::saving::{Array, Output};
use super::table::{Metric, Rows, TILE, Table, check_k, read_points};
use crate::device::kernel::{Kernel, exclusive, shared};
use crate::device::{Device, Scratch};
use crate::harness::flags::{Flags, count};
use crate::harness::{Job, Origin, Outcome, Report, Session, check_fits};

/// The size of each piece of scratch memory, unless one query needs more.
const SCRATCH_BYTES: usize = 16 << 20;

/// With this many queries a pass computes for far longer than it copies, so more would gain nothing.
const MAX_BATCH: usize = 1024;

/// The queries that a block compares its rows with.
const GROUP: u64 = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The rows to search: .npy, .npz, .safetensors, .fvecs, .bvecs, .fbin, .u8bin or .i8bin; a
    /// folder, a pattern or several files are one table
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// The tensor of a .safetensors or .npz data file
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// The queries, one a row or a single vector, in any of those forms
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    queries: Vec<PathBuf>,
    /// The tensor of a .safetensors or .npz query file
    #[arg(long, value_name = "NAME")]
    query_tensor: Option<String>,
    /// How many neighbours to find for each query
    #[arg(short, long, default_value_t = 10, value_parser = count::<u32>)]
    k: u32,
    /// How to measure distance
    #[arg(long, value_enum, default_value_t = Metric::L2, ignore_case = true)]
    metric: Metric,
    /// Save `neighbors` and `distances` to a .npz file, or the neighbours alone to a .npy file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args, flags: &Flags) -> Result<Report> {
    let file = flags.open(&args.data, args.tensor.as_deref())?;
    // One tensor searched against itself needs naming only once.
    let same = args.tensor.as_deref().filter(|_| args.queries == args.data);
    let queries = flags.open(&args.queries, args.query_tensor.as_deref().or(same))?;
    // A vector is one query, unless the rows are single numbers too.
    let rows_a_query =
        if queries.shape().len() == 1 && file.columns() > 1 { queries.rows() } else { 1 };
    let (count, columns) = (queries.rows() / rows_a_query, queries.columns() * rows_a_query);
    if columns != file.columns() {
        return Err(Error::invalid(format!(
            "the dimensions differ: the queries in {} have {columns} columns, and the data in {} has {}",
            queries.path().display(),
            file.path().display(),
            file.columns()
        )));
    }
    check_k(args.k, file.rows() as u64)?;
    let reserve = |path| Output::reserve(path, &["npz", "npy"], &[&file, &queries]);
    let (output, k) = (args.output.as_deref().map(reserve).transpose()?, args.k as usize);

    let mut session = Session::start(flags, file.bytes(), Origin::File)?;
    // Each neighbour is held as numbers, and then as text too.
    check_fits(&session.manager, "the result", (count as u64).saturating_mul(64 * k as u64))?;
    let mut data = session.open(&file)?;
    let table = Table::of_file(&session.device, &file)?.measured_by(args.metric);
    let mut job = Knn::new(&session.device, table, count, k)?;
    let (mut neighbors, mut distances) = (Vec::<Vec<u64>>::new(), Vec::<Vec<f64>>::new());
    session.passes(count.div_ceil(job.batch()) as u64, |pass| {
        let first = pass as usize * job.batch();
        let rows = first * rows_a_query..count.min(first + job.batch()) * rows_a_query;
        job.ask(read_points(&queries, rows)?)?;
        data.pass(&mut job)?;
        for list in job.answers()?.chunks(k) {
            neighbors.push(list.iter().map(|neighbor| neighbor.row).collect());
            distances.push(list.iter().map(|neighbor| neighbor.distance).collect());
        }
        Ok(())
    })?;
    session.finish_then(|| {
        if let Some(output) = output {
            let (rows, gaps, shape) = (neighbors.concat(), distances.concat(), &[count, k]);
            output.save(&[
                Array { name: "neighbors", element: Element::I64, shape, bytes: cast_slice(&rows) },
                Array { name: "distances", element: Element::F64, shape, bytes: cast_slice(&gaps) },
            ])?;
        }
        Ok(Outcome::Neighbors { neighbors, distances })
    })
}

pub struct Knn {
    device: Device,
    table: Table,
    k: usize,
    batch: usize,
    query_count: usize,
    queries: Scratch<f64>,
    distances: Scratch<f64>,
    nearest: Scratch<Neighbor>,
}

impl Knn {
    /// For `queries` queries in all, and `k` neighbours of each. Both are above 0.
    pub fn new(device: &Device, table: Table, queries: usize, k: usize) -> Result<Self> {
        let per_query = (8 * table.columns()).max(size_of::<Neighbor>() * k);
        let batch = (SCRATCH_BYTES / per_query).clamp(1, MAX_BATCH.min(queries));
        Ok(Self {
            queries: Scratch::new(device, batch * table.columns())?,
            distances: Scratch::new(device, SCRATCH_BYTES / 8)?,
            nearest: Scratch::new(device, batch * k)?,
            device: device.clone(),
            table,
            k,
            batch,
            query_count: 0,
        })
    }

    /// The most queries that one pass answers.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// Sets the queries of the next pass.
    pub fn ask(&mut self, mut queries: Vec<f64>) -> Result<()> {
        self.table.metric().prepare(&mut queries, self.table.columns());
        self.queries.write(&queries)?;
        self.query_count = queries.len() / self.table.columns();
        self.nearest.write(&vec![Neighbor::NONE; self.query_count * self.k])
    }

    /// Waits for the `k` neighbours of each query in turn, and fails if the data was bad.
    pub fn answers(&self) -> Result<Vec<Neighbor>> {
        self.table.check()?;
        let mut nearest = self.nearest.read()?;
        nearest.truncate(self.query_count * self.k);
        Ok(nearest)
    }
}

impl Job for Knn {
    fn row_bytes(&self) -> usize {
        self.table.row_bytes()
    }

    unsafe fn launch(&mut self, address: u64, piece: Range<usize>) -> Result<()> {
        let step = SCRATCH_BYTES / 8 / self.batch * self.row_bytes();
        let (query_count, k) = (self.query_count as u64, self.k as u64);
        let (queries, nearest) = (self.queries.address(), self.nearest.address());
        let distances = self.distances.address();
        for start in piece.clone().step_by(step) {
            let part = start..piece.end.min(start + step);
            let rows = self.table.rows(address + (start - piece.start) as u64, part);
            let (first, count) = (rows.first, rows.count);
            // SAFETY: the caller vouches for the rows. `step` makes their distances fit, and our
            // scratch outlives the stream's work.
            unsafe {
                self.device.launch(Distances { rows, queries, query_count, out: distances })?;
                self.device.launch(Select { distances, first, count, query_count, k, nearest })?;
            }
        }
        Ok(())
    }
}

/// Writes to `out`, for each query, its distance to each row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Distances {
    pub rows: Rows,
    pub queries: u64,
    pub query_count: u64,
    pub out: u64,
}

impl Kernel for Distances {
    const NAME: &'static str = "knn_distances";

    fn name(&self) -> &'static str {
        if self.rows.cosine == 0 { Self::NAME } else { "knn_distances_cosine" }
    }

    fn blocks(&self, _processors: u64) -> u64 {
        self.rows.count.div_ceil(TILE) * self.query_count.div_ceil(GROUP)
    }

    #[inline(always)]
    unsafe fn simulate(&self) {
        // SAFETY: the caller vouches for the fields.
        unsafe {
            let queries: &[f64] = shared(self.queries, self.query_count * self.rows.columns);
            let out: &mut [f64] = exclusive(self.out, self.query_count * self.rows.count);
            self.rows.each(
                #[inline(always)]
                |index, row| {
                    let mut finite = true;
                    for (query, values) in queries.chunks_exact(row.len()).enumerate() {
                        let distance = self.rows.distance(row, values);
                        out[query * self.rows.count as usize + index] = distance;
                        finite &= distance.is_finite();
                    }
                    finite
                },
            );
        }
    }
}

/// A row, and its distance from a query.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Neighbor {
    pub distance: f64,
    pub row: u64,
}

impl Neighbor {
    pub const NONE: Self = Self { distance: f64::INFINITY, row: u64::MAX };
}

/// Merges what [`Distances`] wrote for the `count` rows from `first` on into each query's ordered
/// list of `k` neighbours, all of which have lower numbers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Select {
    pub distances: u64,
    pub first: u64,
    pub count: u64,
    pub query_count: u64,
    pub k: u64,
    pub nearest: u64,
}

impl Kernel for Select {
    const NAME: &'static str = "knn_select";

    fn blocks(&self, _processors: u64) -> u64 {
        self.query_count
    }

    unsafe fn simulate(&self) {
        let k = self.k as usize;
        // SAFETY: the caller vouches for the fields.
        let (distances, lists): (&[f64], &mut [Neighbor]) = unsafe {
            let lists = exclusive(self.nearest, self.query_count * self.k);
            (shared(self.distances, self.query_count * self.count), lists)
        };
        let mut merged = Vec::new();
        for (list, distances) in lists.chunks_mut(k).zip(distances.chunks(self.count as usize)) {
            // Sorting in batches keeps the bar for entering high, and the cost low for a large k.
            let batch = k.max(256);
            for (distances, first) in distances.chunks(batch).zip((self.first..).step_by(batch)) {
                let bar = list[k - 1].distance;
                let entering = distances.iter().zip(first..).filter(|(d, _)| **d < bar);
                merged.clear();
                merged.extend(entering.map(|(&distance, row)| Neighbor { distance, row }));
                if !merged.is_empty() {
                    merged.extend_from_slice(list);
                    merged
                        .sort_by(|a, b| a.distance.total_cmp(&b.distance).then(a.row.cmp(&b.row)));
                    list.copy_from_slice(&merged[..k]);
                }
            }
        }
    }
}
