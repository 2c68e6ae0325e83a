//! `um run knn` and `um run kmeans`, over the rows of a file or of a generated table.

use std::ops::Range;
use std::path::PathBuf;

use um::{Dataset, Error, Result};

use super::flags::{Flags, count, size, whole_rows};
use super::report::{Outcome, Report};
use super::session::{Origin, Session};
use crate::generate::{COLUMNS, blob_word};
use crate::work::{Kmeans, Knn, Table, check_fits};

#[derive(clap::Args)]
pub struct KnnArgs {
    /// The rows to search: .npy, .fvecs, .bvecs, .fbin or .safetensors
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The tensor of a .safetensors data file
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// The queries, one a row, in any of those formats
    #[arg(long, value_name = "FILE")]
    queries: PathBuf,
    /// The tensor of a .safetensors query file
    #[arg(long, value_name = "NAME")]
    query_tensor: Option<String>,
    /// How many neighbours to find for each query
    #[arg(short, long, default_value_t = 10, value_parser = count::<u32>)]
    k: u32,
}

#[derive(clap::Args)]
pub struct KmeansArgs {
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

fn check_k(k: u32, rows: u64) -> Result<()> {
    if u64::from(k) > rows {
        let message = format!("-k {k} is above the number of rows; the most it can be is {rows}");
        return Err(Error::invalid(message));
    }
    Ok(())
}

/// Reads centres or queries. A bad one would spoil the distance to every row, and hide the cause.
fn read_points(file: &Dataset, rows: Range<usize>) -> Result<Vec<f64>> {
    let values = file.read_rows(rows.clone())?;
    let Some(bad) = values.iter().position(|value| !value.powi(2).is_finite()) else {
        return Ok(values);
    };
    let (path, row) = (file.path().display(), rows.start + bad / file.columns());
    Err(Error::invalid(format!(
        "{path}: row {row} holds {:e}, whose square is not finite; remove or replace such values",
        values[bad]
    )))
}

pub fn knn(args: &KnnArgs, flags: &Flags) -> Result<Report> {
    let file = Dataset::open(&args.data, args.tensor.as_deref())?;
    // One tensor searched against itself needs naming only once.
    let same = args.tensor.as_deref().filter(|_| args.queries == args.data);
    let queries = Dataset::open(&args.queries, args.query_tensor.as_deref().or(same))?;
    if queries.columns() != file.columns() {
        return Err(Error::invalid(format!(
            "the dimensions differ: the queries in {} have {} columns, and the data in {} has {}",
            args.queries.display(),
            queries.columns(),
            args.data.display(),
            file.columns()
        )));
    }
    check_k(args.k, file.rows() as u64)?;
    flags.protect(&args.data).and(flags.protect(&args.queries))?;
    let (count, k) = (queries.rows(), args.k as usize);

    let mut session = Session::start(flags, file.bytes(), Origin::File)?;
    // Each neighbour is held as numbers, and then as text too.
    check_fits(&session.manager, "the result", (count as u64).saturating_mul(64 * k as u64))?;
    let mut data = session.open(&file)?;
    let mut job = Knn::new(&session.device, Table::of_file(&session.device, &file)?, count, k)?;
    let (mut neighbors, mut distances) = (Vec::new(), Vec::new());
    session.passes(count.div_ceil(job.batch()) as u64, |pass| {
        let first = pass as usize * job.batch();
        job.ask(&read_points(&queries, first..count.min(first + job.batch()))?)?;
        data.pass(&mut job)?;
        for list in job.answers()?.chunks(k) {
            neighbors.push(list.iter().map(|neighbor| neighbor.row).collect());
            distances.push(list.iter().map(|neighbor| neighbor.distance).collect());
        }
        Ok(())
    })?;
    session.finish(Outcome::Neighbors { neighbors, distances })
}

pub fn kmeans(args: &KmeansArgs, flags: &Flags) -> Result<Report> {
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
