//! `um run`: one workload over paged data, and what the paging cost.

mod flags;
mod matmul;
mod report;
mod rows;
mod session;
mod words;

use clap::Subcommand;
use flags::Flags;
pub use flags::{Paging, build_aloud, size};
use report::Report;
use um::Result;

use crate::output;

/// Run a workload over data that is larger than the budget
#[derive(clap::Args)]
#[command(subcommand_value_name = "WORKLOAD", subcommand_help_heading = "Workloads")]
pub struct Args {
    #[command(subcommand)]
    workload: Workload,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Workload {
    /// Find the nearest rows to each query
    Knn(rows::KnnArgs),
    /// Cluster rows by Lloyd's method
    Kmeans(rows::KmeansArgs),
    /// Sum a buffer again and again
    Sweep(words::SweepArgs),
    /// Sum 512-byte rows picked at random
    Gather(words::GatherArgs),
    /// Multiply two square matrices, tile by tile
    Matmul(matmul::Args),
}

pub fn report(Args { workload, flags }: &Args) -> Result<Report> {
    match workload {
        Workload::Knn(args) => rows::knn(args, flags),
        Workload::Kmeans(args) => rows::kmeans(args, flags),
        Workload::Sweep(args) => words::sweep(args, flags),
        Workload::Gather(args) => words::gather(args, flags),
        Workload::Matmul(args) => matmul::run(args, flags),
    }
}

pub fn run(args: &Args) -> Result<()> {
    let report = report(args)?;
    if args.flags.json { output::print_json(&report) } else { output::print(&report.table()) }
}
