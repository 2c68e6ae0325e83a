//! `um bench`: each case beside its baselines and its floor, all measured in one run.
//!
//! Every result is checked. A case that fails is reported in its row, and the others still run.

mod baselines;
mod cases;
mod host;
mod link;
mod report;
mod rig;
mod small;
mod trial;

use std::path::PathBuf;
use std::time::Instant;

use cases::{CASES, Case, Kind, Target};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
pub use link::Link;
use report::{Figures, Report, Row};
use rig::Rig;
use um::{Error, ErrorKind, Manager, Result, format_size};

use crate::device::{Device, Driver};
use crate::harness::check_fits;
use crate::harness::flags::{Paging, build_aloud, size};
use crate::output;

/// Budgets are whole multiples of this, so that every fraction of one that a case uses is whole rows.
const BUDGET_STEP: u64 = 1 << 20;

/// Measure paging against its baselines and the floor that the link allows.
#[derive(clap::Args)]
pub struct Args {
    /// The cases to run [default: all but beyond-card]
    #[arg(long, value_name = "CASE,...", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(CASES.iter().map(|case| case.name)))]
    only: Vec<String>,
    /// Device memory to use [default: 8GiB or what the machine allows; 64MiB on sim]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    budget: Option<u64>,
    /// The data of beyond-card [default: 1.2 times the card's memory]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    size: Option<u64>,
    /// Passes before the clock starts
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u64).range(..=1000))]
    warm_up: u64,
    /// Timed passes [default: 3 to 50, by their length]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=10_000))]
    passes: Option<u64>,
    /// Where the file cases put their file, of twice the budget [default: the temporary directory]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Print one JSON object at the end, and the table on stderr as it grows
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    paging: Paging,
}

impl Args {
    fn includes(&self, case: &Case) -> bool {
        match self.only.is_empty() {
            true => case.kind != Kind::BeyondCard,
            false => self.only.iter().any(|name| name.eq_ignore_ascii_case(case.name)),
        }
    }
}

/// The largest case has four budgets of data: twice on the host beside a file of two, and once on
/// the card beside the budget.
fn default_budget(probe: &Manager) -> Result<u64> {
    let wanted = if probe.backend() == "sim" {
        64 << 20
    } else {
        (probe.budget(um::Device(0))? / 5).min(8 << 30)
    };
    Ok(1 << wanted.min(probe.host_limit() / 10).max(BUDGET_STEP).ilog2())
}

/// The rates of the link of a manager's first device, measured over `bytes`.
pub fn measure_link(manager: &Manager, bytes: usize) -> Result<Link> {
    let device = Device::new(manager)?;
    Link::measure(&device, &mut host::HostData::new(&device, bytes)?, bytes)
}

/// Runs the cases, and gives `show` the table as it grows.
pub fn report(args: &Args, show: impl Fn(&str) -> Result<()>) -> Result<Report> {
    // It allocates nothing: it picks the back end, knows the limits and lends the baselines a stream.
    let probe = build_aloud(args.paging.backend())?;
    let backend = probe.backend();
    let budget = args.budget.map_or_else(|| default_budget(&probe), Ok)?;
    if !budget.is_multiple_of(BUDGET_STEP) {
        return Err(Error::invalid(format!(
            "the benchmarks need a budget of whole MiB, such as {}MiB",
            budget.div_ceil(BUDGET_STEP)
        )));
    }

    let cases: Vec<_> = CASES.iter().filter(|case| args.includes(case)).collect();
    let most_bytes = |with_baselines: bool| {
        let quarters = cases.iter().filter_map(|case| match case.kind {
            Kind::Passes(.., quarters) => Some(quarters),
            Kind::Packed(.., quarters) if !with_baselines => Some(quarters),
            _ => None,
        });
        (budget / 4).saturating_mul(quarters.max().unwrap_or(0))
    };
    let what = format!("with a budget of {}, the benchmarks", format_size(budget));
    check_fits(&probe, &what, most_bytes(false).saturating_mul(2))?;
    if cases.iter().any(|case| case.kind == Kind::BeyondCard) {
        let held = args.budget.map_or_else(|| probe.budget(um::Device(0)), Ok)?;
        check_fits(&probe, "--size", args.size.unwrap_or(0).saturating_sub(held))?;
    }

    // A budget that the back end refuses is bad input, not a failure of every case.
    args.paging.builder().backend(backend.parse()?).budget(budget).build()?;

    let device = Device::new(&probe)?;
    let name = device.gpu().map(|gpu| gpu.context().name().or_fail("read the GPU's name"));
    let name = name.transpose()?.unwrap_or_else(|| "the CPU".into());
    let mut rig = Rig::new(args, device, backend.parse()?, budget, most_bytes(true))?;
    let mut report =
        Report { backend, device: name, budget_bytes: budget, link: rig.link(), cases: Vec::new() };
    show(&report.heading())?;
    for case in cases {
        let started = Instant::now();
        let figures = match case.kind {
            Kind::Passes(work, source, quarters) => {
                rig.measure(work, source, quarters).map(Figures::Paging)
            }
            Kind::Packed(data, work, quarters) => {
                let compared = case.targets.iter().any(|t| matches!(t, Target::OverUnpacked(_)));
                rig.packed(data, work, quarters, compared).map(Figures::Paging)
            }
            Kind::BeyondCard => rig.beyond_card().map(Figures::Paging),
            Kind::Lease => rig.alone().and_then(small::lease),
            Kind::Allocate => rig.alone().and_then(small::allocate),
            Kind::SmallBuffers => rig.alone().and_then(small::overhead),
        };
        let targets = if backend == "cuda" { case.targets } else { &[] };
        let row = Row::new(case.name, figures, targets, started.elapsed().as_secs_f64());
        if row.failed() {
            rig.clear();
        }
        show(&row.line())?;
        report.cases.push(row);
    }
    Ok(report)
}

pub fn run(args: &Args) -> Result<()> {
    let report = report(args, |text| {
        if !args.json {
            return output::print(text);
        }
        output::note(text);
        Ok(())
    })?;
    if args.json {
        output::print_json(&report)?;
    }
    match report.cases.iter().filter(|row| row.failed()).count() {
        0 => Ok(()),
        failed => Err(Error::new(ErrorKind::Kernel, format!("{failed} of the cases failed"))),
    }
}
