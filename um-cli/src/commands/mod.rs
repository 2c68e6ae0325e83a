//! The subcommands, one a module.

pub mod bench;
pub mod doctor;
pub mod exec;
pub mod replay;
pub mod run;

use clap::{Parser, Subcommand};

/// Buffers larger than the GPU, paged under a hard budget.
#[derive(Parser)]
#[command(
    name = "um",
    version,
    after_help = "To see it work, with or without a GPU: um run kmeans"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    Exec(exec::Args),
    Run(run::Args),
    Replay(Box<replay::Args>),
    Bench(bench::Args),
    Doctor(doctor::Args),
}

/// Gives the exit status.
pub fn run(command: Command) -> um::Result<u8> {
    let done = match command {
        Command::Exec(args) => return exec::run(args),
        Command::Run(args) => run::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    };
    done.map(|()| 0)
}
