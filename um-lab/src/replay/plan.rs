//! Carries out a [`Replay`]: settles its settings against the trace, plays the runs, writes files.

use std::fs::File;
use std::path::Path;

use um_core::engine::MAX_PAGE_BYTES;
use um_core::record::Header;
use um_core::{Error, ErrorKind, Result, format_size};

use super::demand::Demand;
use super::launches;
use super::recording::Recording;
use super::requests::Requests;
use super::run::{Candidate, Common, Kind, Prefetch, Run, Watch};
use super::settings::Replay;
use super::spool::Stop;
use super::study;
use super::workload::{Player, Workload};
use crate::capacity::Capacity;
use crate::cost::{Export, why_no_times};
use crate::outcome::Results;
use crate::trace::{Contents, Identified, Reader, Trace};
use crate::warm_up::WarmUp;

const ID_PAGE_BYTES: u64 = 2 << 20;
const ADDRESS_PAGE_BYTES: u64 = 4 << 10;
const HALF: Capacity = Capacity::Percent(50.0);
const MAX_DEPTH: usize = 1 << 12;

/// A replay's settings with nothing left open.
struct Plan {
    policies: Vec<Candidate>,
    capacities: Vec<Capacity>,
    common: Common,
}

impl Replay {
    /// Reads the trace, once, and plays every run, on all cores.
    pub fn run(&self, trace: Trace) -> Result<Results> {
        carry_out(self, trace)
    }
}

fn carry_out(replay: &Replay, trace: Trace) -> Result<Results> {
    let name = trace.name().to_owned();
    let in_trace = |error: Error| match error.kind() {
        ErrorKind::Policy => error,
        kind => Error::with_source(kind, &name, error),
    };
    // Mistakes in the settings show before any wait for the trace.
    Plan::new(replay, None, ID_PAGE_BYTES)?;
    [&replay.report, &replay.timeline]
        .into_iter()
        .flatten()
        .try_for_each(|path| check_output(path))?;

    let (mut plan, workload) = match trace.identify().map_err(in_trace)? {
        Identified::Recording(bytes) => {
            let mut recording = Recording::load(bytes, &replay.stop).map_err(in_trace)?;
            let header = &recording.header;
            let plan =
                Plan::new(replay, Some(header), header.settings.page_bytes).map_err(in_trace)?;
            recording.survey(plan.common.page_bytes).map_err(in_trace)?;
            (plan, Workload::Recording(recording))
        }
        Identified::Launches(text) => {
            let header = launches::live_header(replay.capacities.first().copied());
            let mut plan = Plan::new(replay, Some(&header), header.settings.page_bytes)?;
            if replay.capacities.is_empty() {
                plan.capacities = vec![HALF];
            }
            let page_bytes = plan.common.page_bytes;
            let recording =
                launches::convert(text, &header, page_bytes, &replay.stop).map_err(in_trace)?;
            (plan, Workload::Recording(recording))
        }
        // Their pages are adopted memory to the engine, which never packs that.
        Identified::Requests(_) if replay.pack_ratio.is_some_and(|ratio| ratio < 1.0) => {
            let message = "a pack ratio needs a recording or a list of launches; for this trace, \
                           raise the capacity instead";
            return Err(in_trace(Error::invalid(message)));
        }
        Identified::Requests(reader) => {
            let usual = if reader.addresses { ADDRESS_PAGE_BYTES } else { ID_PAGE_BYTES };
            let plan = Plan::new(replay, None, reader.page_bytes.unwrap_or(usual))?;
            if let Some(run) = plan.single_pass(replay)? {
                return stream(reader, &run, &replay.stop).map_err(in_trace);
            }
            let mut requests =
                Requests::load(reader, plan.common.page_bytes, &replay.stop).map_err(in_trace)?;
            if !plan.common.is_plain_demand() || replay.timeline.is_some() {
                requests.lay_out();
            }
            (plan, Workload::Requests(requests))
        }
    };

    let contents = workload.contents();
    let distinct_pages = contents.ids.len() as u64;
    if let Some(warm_up) = replay.warm_up {
        plan.common.warm_up = warm_up.requests(contents.requests).map_err(in_trace)?;
    }
    let runs = plan.runs(distinct_pages)?;
    let player = Player::new(&workload, replay.progress.as_ref());
    let outcomes = player.all(&runs).into_iter().collect::<Result<Vec<_>>>()?;
    plan.common.check_counted(&outcomes[0]).map_err(in_trace)?;
    let mut warnings = contents.warnings.clone();
    warnings.extend(outcomes.iter().filter(|outcome| outcome.policy_errors > 0).map(|outcome| {
        format!(
            "{} at capacity {}: the engine worked around {} wrong answers or panics",
            outcome.policy, outcome.capacity, outcome.policy_errors
        )
    }));

    if let Some(path) = &replay.timeline {
        let mut export =
            Export::new(File::create(path).map_err(|cause| cannot_write(path, cause))?);
        player.one(&runs[0], Watch { export: Some(&mut export), ..Watch::default() })?;
        export.finish().map_err(|cause| cannot_write(path, cause))?;
    }
    let reading = reading(contents, &plan.common);
    let mut advice = None;
    if let Some(path) = &replay.report {
        let study = study::study(&player, &runs, &outcomes)?;
        std::fs::write(path, study.html(&name, &reading, &warnings))
            .map_err(|cause| cannot_write(path, cause))?;
        advice = Some(study.advice());
    }
    let why_no_times = why_no_times(plan.common.page_bytes);
    Ok(Results { outcomes, distinct_pages, reading, warnings, why_no_times, advice })
}

fn reading(contents: &Contents, common: &Common) -> String {
    let Contents { requests, ids, reading, .. } = contents;
    let warm_up = match common.warm_up {
        0 => String::new(),
        requests => format!(" (the first {requests} warm up)"),
    };
    let (pages, size) = (ids.len(), format_size(common.page_bytes));
    format!("{requests} requests{warm_up} for {pages} distinct pages of {size}, {reading}")
}

/// Plays a live policy as the trace is read, and keeps nothing.
fn stream(reader: Reader, run: &Run<'_>, stop: &Stop) -> Result<Results> {
    let mut results = Results::default();
    let outcome = run.guard(|| {
        let Kind::Live(make) = &run.policy.kind else { unreachable!("only live policies stream") };
        let mut demand = Demand::new(make()?, run, None);
        let contents = reader.read(run.common.page_bytes, &mut |block, ids| {
            stop.check().and_then(|()| demand.play(block, ids, None))
        })?;
        results.reading = reading(&contents, run.common);
        (results.distinct_pages, results.warnings) = (contents.ids.len() as u64, contents.warnings);
        Ok(demand.finish(run))
    })?;
    run.common.check_counted(&outcome)?;
    let why_no_times = why_no_times(run.common.page_bytes);
    Ok(Results { outcomes: vec![outcome], why_no_times, ..results })
}

impl Plan {
    fn new(replay: &Replay, recorded: Option<&Header>, page_bytes: u64) -> Result<Self> {
        let settings = recorded.map(|header| &header.settings);
        let page_bytes = replay.page_bytes.unwrap_or(page_bytes);
        if !page_bytes.is_power_of_two() || page_bytes > MAX_PAGE_BYTES {
            return Err(Error::invalid(format!(
                "the page size must be a power of two up to 4 GiB, not {page_bytes} bytes"
            )));
        }
        let depth = replay.depth.or(settings.map(|settings| settings.depth)).unwrap_or(0);
        if depth > MAX_DEPTH {
            return Err(Error::invalid(format!(
                "the depth must be at most {MAX_DEPTH}, not {depth}"
            )));
        }
        if let Some(ratio) = replay.pack_ratio.filter(|ratio| !(*ratio > 0.0 && *ratio <= 1.0)) {
            return Err(Error::invalid(format!(
                "the pack ratio must be above 0 and at most 1, such as 0.705 for bf16, not {ratio}"
            )));
        }
        let not_built_in = |what: &str, name: &str, flag: &str| {
            Error::invalid(format!(
                "it was recorded with the {what} {name:?}, which is not built in; choose one with {flag}"
            ))
        };
        let policies = match (&replay.policies[..], recorded) {
            ([], Some(Header { policy, .. })) => {
                vec![
                    Candidate::built_in(policy)
                        .map_err(|_| not_built_in("policy", policy, "--policy")),
                ]
            }
            ([], None) => ["auto", "lru", "belady"].map(Candidate::built_in).into(),
            (chosen, _) => chosen.to_vec(),
        };
        let policies = policies.into_iter().collect::<Result<Vec<_>>>()?;
        if replay.timeline.is_some() && matches!(policies[0].kind, Kind::Nvidia) {
            return Err(Error::invalid(
                "a timeline shows the first policy, and nvidia's model has no timeline; put another first",
            ));
        }
        let prefetch = match (&replay.prefetch, recorded) {
            (Some(chosen), _) => chosen.clone(),
            (None, Some(Header { prefetch, .. })) => Prefetch::built_in(prefetch)
                .map_err(|_| not_built_in("prefetcher", prefetch, "--prefetch")),
            (None, None) => Prefetch::built_in("none"),
        }?;
        let own = match settings.map(|settings| settings.budgets.first()) {
            Some(Some(budget)) => Capacity::Bytes(*budget),
            Some(None) => {
                return Err(Error::invalid("its header names no device; record it again"));
            }
            None => HALF,
        };
        let capacities =
            if replay.capacities.is_empty() { vec![own] } else { replay.capacities.clone() };
        let seed = replay.seed.or(settings.map(|settings| settings.seed)).unwrap_or(0);
        // A share is settled when the trace has been read.
        let warm_up =
            if let Some(WarmUp::Requests(requests)) = replay.warm_up { requests } else { 0 };
        Ok(Self {
            policies,
            capacities,
            common: Common {
                page_bytes,
                prefetch,
                depth,
                pack_ratio: replay.pack_ratio,
                seed,
                warm_up,
                cost: replay.cost.clone(),
            },
        })
    }

    /// The only run, if there is nothing else to do and it needs no look at the whole trace.
    fn single_pass(&self, replay: &Replay) -> Result<Option<Run<'_>>> {
        let streams = matches!(self.policies[..], [Candidate { kind: Kind::Live(_), .. }])
            && matches!(self.capacities[..], [Capacity::Pages(_) | Capacity::Bytes(_)])
            && matches!(replay.warm_up, None | Some(WarmUp::Requests(_)))
            && self.common.is_plain_demand()
            && replay.report.is_none()
            && replay.timeline.is_none();
        Ok(if streams { self.runs(0)?.pop() } else { None })
    }

    fn runs(&self, distinct_pages: u64) -> Result<Vec<Run<'_>>> {
        let common = &self.common;
        let mut runs = Vec::new();
        for policy in &self.policies {
            for capacity in &self.capacities {
                runs.push(Run {
                    policy,
                    capacity: capacity.pages(common.page_bytes, distinct_pages)?,
                    common,
                });
            }
        }
        Ok(runs)
    }
}

fn check_output(path: &Path) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    if path.is_dir() || folder.is_some_and(|folder| !folder.is_dir()) {
        let path = path.display();
        return Err(Error::invalid(format!(
            "cannot write {path}; name a file in a folder that exists"
        )));
    }
    Ok(())
}

fn cannot_write(path: &Path, cause: std::io::Error) -> Error {
    Error::with_source(ErrorKind::Io, format!("cannot write {}", path.display()), cause)
}
