//! The `um` command: parses arguments, runs one subcommand and turns its error into an exit status.

mod bench;
mod device;
mod doctor;
mod generate;
mod kernel;
mod output;
mod replay;
mod run;
#[cfg(test)]
mod standin_tests;
mod work;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Buffers larger than the GPU, paged under a hard budget.
#[derive(Parser)]
#[command(
    name = "um",
    version,
    after_help = "To see it work, with or without a GPU: um run kmeans"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Replay(replay::Args),
    Bench(bench::Args),
    Doctor(doctor::Args),
}

fn run(command: Command) -> um::Result<()> {
    match command {
        Command::Run(args) => run::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => usage.exit(),
    };
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("um: {error}");
            ExitCode::from(if error.is_bad_input() { 2 } else { 1 })
        }
    }
}
