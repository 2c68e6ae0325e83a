//! `um replay`: compares policies and capacities on a trace.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use um::{Error, Result, format_size, parse_size};
use um_lab::{Capacity, CostModel, Outcome, Replay, Results, Trace, WarmUp};

use crate::output;

/// Compare policies and budgets on a trace, with no GPU
#[derive(clap::Args)]
pub struct Args {
    /// A recording, a table, JSON Lines, a kernel log or binary ids; plain, gzip, zstd or xz; - for
    /// standard input
    trace: PathBuf,
    /// Policies to compare, or "all" [default: a recording's own, else auto,lru,belady]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', long_help = policy_help())]
    policy: Vec<String>,
    /// Pages (122), sizes (64MiB) or shares of the distinct pages (50%) [default: a recording's
    /// own, else 50%]
    #[arg(long, alias = "budget", value_name = "N,...", value_delimiter = ',')]
    capacity: Vec<Capacity>,
    /// The prefetcher [default: a recording's own, else none]
    #[arg(long, value_name = "NAME", long_help = prefetch_help())]
    prefetch: Option<String>,
    /// A power of two [default: a recording's own, 4KiB for addresses, 2MiB for page ids]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    page_size: Option<u64>,
    /// The pipeline depth [default: a recording's own, else 0]
    #[arg(long, value_name = "N")]
    depth: Option<usize>,
    /// What pages pack to, such as 0.705 for bf16; 1 is no packing [default: a recording's own sizes, else 1]
    #[arg(long, value_name = "RATIO")]
    pack_ratio: Option<f64>,
    /// The seed for policies [default: a recording's own, else 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Requests (100000), or a share of them (10%), to play first and leave out of the counts
    #[arg(long, alias = "warmup", value_name = "N")]
    warm_up: Option<WarmUp>,
    /// Model time with the output of `um bench --json` [default: an H200's figures]
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Bytes a second that kernels get through, like 200GB or 2e11 [default: device memory's speed]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    compute_rate: Option<f64>,
    /// Write an HTML report about the first policy at the first capacity
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Write the first run's modelled migrations for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE.json")]
    timeline: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: Reading,
}

/// A column is a name, or a number from 1. The lab checks the values.
#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "Reading the trace")]
#[serde(rename_all = "kebab-case")]
struct Reading {
    /// um, launches, text, csv, tsv, jsonl, oracleGeneral, uvm-eval, npy, u32 or u64, or a published
    /// layout: msr, spc, arc, alibaba, tencent, twitter, cachelib, mooncake, lackey or pin
    /// [default: detected from the content]
    #[arg(long, value_name = "NAME")]
    format: Option<String>,
    /// The column of the pages, by name or by number from 1, after any that say whose they are:
    /// disk,offset
    #[arg(long, value_name = "COLUMN,...")]
    column: Option<String>,
    /// The keys are byte addresses; short for --keys addresses
    #[arg(long, conflicts_with = "keys")]
    #[serde(skip)]
    addresses: bool,
    /// What the keys are [default: by the column's name and values]
    #[arg(long, value_name = "ids|addresses|text")]
    keys: Option<String>,
    /// The base of keys with no 0x [default: by the first rows]
    #[arg(long, value_name = "10|16")]
    base: Option<String>,
    /// The keys count units of this many bytes, such as sectors of 512
    #[arg(long, value_name = "SIZE")]
    unit: Option<String>,
    /// The column of a request's size, in bytes
    #[arg(long, value_name = "COLUMN")]
    size: Option<String>,
    /// The sizes count units of this many bytes
    #[arg(long, value_name = "SIZE")]
    size_unit: Option<String>,
    /// The column of how many consecutive keys a row requests
    #[arg(long, value_name = "COLUMN")]
    count: Option<String>,
    /// The column of how many times a row happens
    #[arg(long, value_name = "COLUMN")]
    repeat: Option<String>,
    /// The column of the operation
    #[arg(long, value_name = "COLUMN")]
    op: Option<String>,
    /// What its values mean, like 0=read,1=write,2=delete,*=skip
    #[arg(long, value_name = "VALUE=MEANING,...")]
    ops: Option<String>,
    /// Columns to leave out on purpose
    #[arg(long, value_name = "COLUMN,...")]
    ignore: Option<String>,
    /// The header's line, or 0 if there is none [default: detected]
    #[arg(long, value_name = "LINE")]
    header: Option<String>,
    /// A character, tab, space or none [default: detected]
    #[arg(long, value_name = "CHARACTER")]
    separator: Option<String>,
}

fn policy_help() -> String {
    let names = um_lab::policy_names().collect::<Vec<_>>().join(", ");
    format!(
        "Policies to compare: {names}, or all [default: a recording's own, else auto,lru,belady]"
    )
}

fn prefetch_help() -> String {
    let names = um::prefetch::names().collect::<Vec<_>>().join(", ");
    format!("The prefetcher: {names} [default: a recording's own, else none]")
}

fn parse_rate(text: &str) -> Result<f64> {
    let text = text.trim().trim_end_matches("/s");
    text.parse().or_else(|_| parse_size(text).map(|bytes| bytes as f64))
}

pub fn run(args: &Args) -> Result<()> {
    let (replay, trace) = (args.replay()?, args.trace()?);
    let style = |template| ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style("{spinner} reading the trace {elapsed}"));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    let shown = bar.clone();
    let results = replay
        .on_progress(move |done, planned| {
            shown.set_style(style("{spinner} replaying {wide_bar} {pos}/{len} runs"));
            shown.set_length(planned as u64);
            shown.set_position(done as u64);
        })
        .run(trace);
    bar.finish_and_clear();

    let results = results?;
    for warning in &results.warnings {
        output::note(&format!("um: warning: {warning}\n"));
    }
    if !args.json {
        return output::print(&table(&results));
    }
    output::note(&format!("um: {}\n", results.reading));
    if let Some(why) = &results.why_no_times {
        output::note(&format!("um: modelled_seconds is no card's time: {why}\n"));
    }
    output::print_json(&results.outcomes)
}

impl Args {
    fn replay(&self) -> Result<Replay> {
        let mut cost =
            self.calibration.as_ref().map_or(Ok(CostModel::h200()), CostModel::from_calibration)?;
        if let Some(rate) = self.compute_rate {
            cost = cost.compute_rate(rate)?;
        }
        let mut replay = Replay::new().cost_model(cost);
        for name in &self.policy {
            replay = match name.trim().eq_ignore_ascii_case("all") {
                true => um_lab::policy_names().fold(replay, Replay::policy),
                false => replay.policy(name),
            };
        }
        for path in [&self.report, &self.timeline].into_iter().flatten() {
            if is_same_file(path, &self.trace) {
                let path = path.display();
                return Err(Error::invalid(format!(
                    "{path} is the trace itself; write to another file"
                )));
            }
        }
        if self.report.is_some() && self.report == self.timeline {
            return Err(Error::invalid(
                "--report and --timeline name the same file; give each its own",
            ));
        }
        replay = self.capacity.iter().copied().fold(replay, Replay::capacity);
        replay = self.prefetch.as_deref().into_iter().fold(replay, Replay::prefetch);
        replay = self.page_size.into_iter().fold(replay, Replay::page_size);
        replay = self.depth.into_iter().fold(replay, Replay::depth);
        replay = self.pack_ratio.into_iter().fold(replay, Replay::pack_ratio);
        replay = self.seed.into_iter().fold(replay, Replay::seed);
        replay = self.warm_up.into_iter().fold(replay, Replay::warm_up);
        replay = self.report.iter().fold(replay, Replay::report);
        Ok(self.timeline.iter().fold(replay, Replay::timeline))
    }

    fn trace(&self) -> Result<Trace> {
        let mut trace = match self.trace.to_str() {
            Some("-") => Trace::from_reader("standard input", std::io::stdin()),
            _ => Trace::open(&self.trace)?,
        };
        let flags = serde_json::to_value(&self.reading).expect("the flags are plain data");
        for (name, value) in flags.as_object().into_iter().flatten() {
            trace = value.as_str().into_iter().fold(trace, |trace, value| trace.flag(name, value));
        }
        Ok(if self.reading.addresses { trace.addresses() } else { trace })
    }
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// A column's title, and its cell for an outcome.
type Column = (&'static str, fn(&Outcome) -> String);

const COUNTS: [Column; 7] = [
    ("policy", |run| run.policy.clone()),
    ("capacity", |run| run.capacity.to_string()),
    ("misses", |run| run.misses.to_string()),
    ("miss ratio", |run| format!("{:.2}%", 100.0 * run.misses as f64 / run.requests.max(1) as f64)),
    ("evictions", |run| run.evictions.to_string()),
    ("to device", |run| format_size(run.bytes_to_device)),
    ("to host", |run| format_size(run.bytes_to_host)),
];
const TIMES: [Column; 2] = [
    ("remaps", |run| run.remaps.to_string()),
    ("modelled", |run| output::duration(run.modelled_seconds)),
];
const STEP: Column = ("a step", |run| run.step_seconds.map(output::duration).unwrap_or_default());
const PREFETCHES: [Column; 2] = [
    ("prefetches used", |run| run.prefetches_used.to_string()),
    ("wasted", |run| run.prefetches_wasted.to_string()),
];

fn table(results: &Results) -> String {
    let mut columns = COUNTS.to_vec();
    if results.why_no_times.is_none() {
        columns.extend(TIMES);
        if results.outcomes.iter().any(|outcome| outcome.step_seconds.is_some()) {
            columns.push(STEP);
        }
    }
    if results.outcomes.iter().any(|outcome| outcome.prefetches > 0) {
        columns.extend(PREFETCHES);
    }
    let mut rows: Vec<Vec<String>> =
        vec![columns.iter().map(|(title, _)| (*title).into()).collect()];
    let cells = |outcome| columns.iter().map(|(_, cell)| cell(outcome)).collect();
    rows.extend(results.outcomes.iter().map(cells));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns.len()).map(width).collect();

    let mut text = format!("{}\n\n", results.reading);
    for row in &rows {
        text += &format!("{:<1$}", row[0], widths[0]);
        text.extend(
            row.iter().zip(&widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}")),
        );
        text.push('\n');
    }
    text.extend(results.why_no_times.iter().map(|why| format!("\nNo times are shown: {why}.\n")));
    text.extend(results.advice.iter().map(|advice| format!("\n{advice}\n")));
    text
}
