//! `um run`: one workload over paged data, and what the paging cost.

use clap::Subcommand;
use um::Result;

use crate::harness::Report;
use crate::harness::flags::Flags;
use crate::output;
use crate::workloads::{bfs, gather, kmeans, knn, matmul, stencil, sweep};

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
    Knn(knn::Args),
    /// Cluster rows by Lloyd's method
    Kmeans(kmeans::Args),
    /// Sum a buffer again and again
    Sweep(sweep::Args),
    /// Sum 512-byte rows picked at random
    Gather(gather::Args),
    /// Multiply two square matrices, tile by tile
    Matmul(matmul::Args),
    /// Search a graph breadth first
    Bfs(bfs::Args),
    /// Relax a grid by a five-point stencil
    Stencil(stencil::Args),
}

pub fn report(Args { workload, flags }: &Args) -> Result<Report> {
    match workload {
        Workload::Knn(args) => knn::run(args, flags),
        Workload::Kmeans(args) => kmeans::run(args, flags),
        Workload::Sweep(args) => sweep::run(args, flags),
        Workload::Gather(args) => gather::run(args, flags),
        Workload::Matmul(args) => matmul::run(args, flags),
        Workload::Bfs(args) => bfs::run(args, flags),
        Workload::Stencil(args) => stencil::run(args, flags),
    }
}

pub fn run(args: &Args) -> Result<()> {
    let report = report(args)?;
    if args.flags.json { output::print_json(&report) } else { output::print(&report.table()) }
}
