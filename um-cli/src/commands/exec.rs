//! `um exec`: runs a program with its GPU memory paged.

use std::ffi::OsString;
use std::io::ErrorKind::NotFound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::builder::NonEmptyStringValueParser;
use um::{Error, Result};
use um_exec::{NotStarted, Settings};

use crate::harness::flags::size;
use crate::output::note;

const LIBRARY: &[u8] = include_bytes!(env!("UM_SHIM"));

/// Runs any CUDA program, unchanged, with its GPU memory paged under a budget
#[derive(clap::Args)]
#[command(after_help = "Example: um exec --budget 24GiB -- python finetune.py")]
pub struct Args {
    /// Device memory for each process's allocations [default: what is free, less headroom]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    budget: Option<u64>,
    /// Host memory for what each process has beyond that [default: 90% of what is free]
    #[arg(long, value_name = "SIZE", value_parser = um::parse_size)]
    host_limit: Option<u64>,
    /// Who moves the pages: um, or the driver with um's prefetches
    #[arg(long, value_name = "NAME", value_parser = ["cuda", "cuda-managed"], default_value = "cuda")]
    backend: String,
    /// The eviction policy, such as auto, lru or arc [default: auto]
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// Pack the pages that cross the link: auto, on or off [default: auto, which is on for cuda]
    #[arg(long, value_name = "WHEN")]
    pack: Option<um::Pack>,
    /// Record the run, with its kernels' times, for `um replay`
    #[arg(long, value_name = "TRACE")]
    record: Option<PathBuf>,
    /// Write the statistics as JSON
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Vet every launch for accesses that um did not foresee, not only each kernel's first (slow)
    #[arg(long)]
    check: bool,
    /// Run the kernels whose names contain this with every allocation mapped; may be repeated
    #[arg(long, value_name = "KERNEL", value_parser = NonEmptyStringValueParser::new())]
    touches_all: Vec<String>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program cannot be started: with a shell's status for that, or an error.
pub fn run(args: Args) -> Result<u8> {
    let output = |path: &Option<PathBuf>| {
        path.as_deref().map(|path| output(path, &args.command)).transpose()
    };
    let (record, stats) = (output(&args.record)?, output(&args.stats)?);
    if record.is_some() && record == stats {
        return Err(Error::invalid("--record and --stats name the same file"));
    }
    let settings = Settings {
        budget: args.budget,
        host_limit: args.host_limit,
        managed: args.backend == "cuda-managed",
        policy: args.policy,
        record,
        stats,
        check: args.check,
        touches_all: args.touches_all,
        ..Settings::default()
    };
    let mut program = Command::new(&args.command[0]);
    program.args(&args.command[1..]).envs(args.pack.map(|pack| ("UM_PACK", pack.to_string())));
    match um_exec::start(settings, LIBRARY, program) {
        NotStarted::Setup(error) => Err(error),
        NotStarted::Program(cause) => {
            note(&format!("um: cannot run {:?}: {cause}\n", args.command[0]));
            Ok(if cause.kind() == NotFound { 127 } else { 126 })
        }
    }
}

/// The absolute path of an output, since the program may change its folder.
fn output(path: &Path, command: &[OsString]) -> Result<OsString> {
    let identity = |path: &Path| {
        path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    };
    let shown = path.display();
    if identity(path).is_some()
        && command.iter().any(|word| identity(word.as_ref()) == identity(path))
    {
        return Err(Error::invalid(format!(
            "{shown} is given to the program too; name another file"
        )));
    }
    let absolute = std::path::absolute(path).map(OsString::from);
    absolute.map_err(|cause| Error::invalid(format!("cannot write {shown:?}: {cause}")))
}
