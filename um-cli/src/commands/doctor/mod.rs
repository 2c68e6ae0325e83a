//! `um doctor`: what this machine offers um, and what to do about what it lacks.
//!
//! It only reads settings. Nothing that it finds is a failure of the command, except under `--check`.

mod advice;
pub mod check;
mod findings;
mod nvml;
mod text;

pub use findings::Report;
use um::{Backend, Builder, Error, ErrorKind, Result};

use crate::output;

/// Describe the driver and the GPUs, and say which back end um uses and why.
#[derive(clap::Args)]
pub struct Args {
    /// Run a short self-test of this back end instead: sim, cuda, cuda-managed or auto
    #[arg(long, value_name = "BACKEND")]
    check: Option<Backend>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// A builder that leaves the recording named by `UM_RECORD` alone.
fn builder() -> Builder {
    Builder::new().record("/dev/null")
}

pub fn run(args: &Args) -> Result<()> {
    let Some(backend) = args.check else {
        let report = Report::gather();
        return if args.json { output::print_json(&report) } else { output::print(&report.text()) };
    };
    let checked = check::run(backend);
    if args.json { output::print_json(&checked) } else { output::print(&checked.text()) }?;
    match checked.first_failure() {
        None => Ok(()),
        Some(why) => Err(Error::new(ErrorKind::Driver, format!("the self-test failed: {why}"))),
    }
}
