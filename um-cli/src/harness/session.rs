//! The frame of every workload: a manager made from the flags, its data, and timed passes.

use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use um::{Advice, Backend, Builder, Dataset, Error, Location, Manager, Result, format_size};

use super::flags::{Access, Budget, Flags, build_aloud};
use super::report::{Outcome, Report};
use super::{Paged, Reach, check_fits};
use crate::device::{Device, Mark};

/// Later passes count in the total time only, so that a long run's memory stays flat.
const MAX_TIMED_PASSES: u64 = 10_000;

/// Where the data comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    File,
    /// We make it, at the size that the user gave.
    Generated,
    /// We choose its size too, and a budget left unset is half of it.
    Demonstration,
}

impl Origin {
    pub fn generated(size: Option<u64>) -> Self {
        if size.is_some() { Self::Generated } else { Self::Demonstration }
    }
}

/// A budget that is a share of the data may have been refused because of the data's size.
fn blame(error: Error, data_bytes: u64, origin: Origin) -> Error {
    if origin != Origin::File
        && let Ok(probe) = Builder::new().backend(Backend::Sim).build()
        && let Err(too_large) = check_fits(&probe, "the data", data_bytes)
    {
        return too_large;
    }
    if !error.to_string().contains("budget") {
        return error;
    }
    Error::new(error.kind(), format!("{error}; the data has {}", format_size(data_bytes)))
}

pub struct Session {
    pub manager: Manager,
    pub device: Device,
    reach: Reach,
    in_place: bool,
    data_bytes: u64,
    started: Instant,
    marks: Vec<Mark>,
    /// The times of the passes that have been waited for.
    pass_seconds: Vec<f64>,
    progress: ProgressBar,
}

impl Session {
    pub fn start(flags: &Flags, data_bytes: u64, origin: Origin) -> Result<Self> {
        let mut builder = flags.paging.builder().seed(flags.seed);
        let budget = flags.budget.or((origin == Origin::Demonstration).then_some(Budget::HALF));
        if let Some(budget) = budget {
            builder = builder.budget(budget.bytes(data_bytes));
        }
        builder = flags.host_limit.into_iter().fold(builder, Builder::host_limit);
        builder = flags.spill_dir.iter().fold(builder, Builder::spill_dir);
        if let Some(bytes) = flags.pinned_limit {
            builder = builder.pinned_limit(bytes);
        }
        if let Some(path) = &flags.record {
            builder = builder.record(path);
        }
        let manager = match (build_aloud(builder), budget) {
            (Ok(manager), _) => manager,
            (Err(error), Some(Budget::Share(_))) => return Err(blame(error, data_bytes, origin)),
            (Err(error), _) => return Err(error),
        };
        if origin != Origin::File && manager.spill_dir().is_none() {
            check_fits(&manager, "the data", data_bytes).map_err(|error| {
                Error::new(error.kind(), format!("{error}; --spill-dir puts the rest on a disk"))
            })?;
        }
        let reach = match flags.access {
            Access::InPlace if origin == Origin::File => {
                return Err(Error::invalid(
                    "kernels cannot read a file in place; use --access lease",
                ));
            }
            Access::Lease | Access::InPlace => Reach::Chunks(flags.paging.chunk),
            Access::Fault if manager.backend() == "cuda" => {
                return Err(Error::invalid(
                    "kernels cannot fault on `cuda`; use --access lease, \
                     or --backend sim or cuda-managed",
                ));
            }
            Access::Fault if origin == Origin::File && manager.backend() != "sim" => {
                return Err(Error::invalid("only `sim` can fault on a file; use --access lease"));
            }
            Access::Fault => Reach::Faults,
        };
        let style = ProgressStyle::with_template("{msg:10} {wide_bar} {percent:>3}% {eta:>4}");
        let progress = ProgressBar::no_length()
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        let (device, started) = (Device::new(&manager)?, Instant::now());
        let (in_place, (marks, pass_seconds)) =
            (flags.access == Access::InPlace, Default::default());
        Ok(Self {
            manager,
            device,
            reach,
            in_place,
            data_bytes,
            started,
            marks,
            pass_seconds,
            progress,
        })
    }

    /// A buffer of zeros.
    pub fn allocate(&self, bytes: u64) -> Result<Paged> {
        let buffer = self.manager.alloc(bytes as usize)?;
        if self.in_place {
            buffer.advise(.., Advice::PreferredLocation(Location::Host))?;
        }
        Ok(Paged::new(buffer, &self.device, self.reach))
    }

    /// A buffer that the host fills with `word` of each index.
    pub fn generate(&self, bytes: u64, word: impl Fn(u64) -> u32 + Sync) -> Result<Paged> {
        let mut data = self.allocate(bytes)?;
        self.stage("generating", bytes);
        data.fill(&word, &self.progress)?;
        Ok(data)
    }

    /// A buffer backed by the rows of a file.
    pub fn open(&self, file: &Dataset) -> Result<Paged> {
        Ok(Paged::new(file.map(&self.manager)?, &self.device, self.reach))
    }

    fn stage(&self, name: &'static str, length: u64) {
        self.progress.set_message(name);
        self.progress.set_length(length);
        self.progress.reset();
    }

    /// Queues `count` passes with no wait between them. The run's time starts here.
    pub fn passes(&mut self, count: u64, mut pass: impl FnMut(u64) -> Result<()>) -> Result<()> {
        self.stage("running", count);
        self.started = Instant::now();
        self.marks.push(self.device.mark()?);
        for index in 0..count {
            pass(index)?;
            if index < MAX_TIMED_PASSES {
                self.marks.push(self.device.mark()?);
            }
            self.progress.inc(1);
        }
        Ok(())
    }

    /// Like `passes`, but waits for each pass and then checks it, or prepares the next, with
    /// the clock stopped.
    pub fn checked_passes<T>(
        &mut self,
        count: u64,
        state: &mut T,
        mut pass: impl FnMut(&mut T, u64) -> Result<()>,
        mut check: impl FnMut(&mut T, u64) -> Result<()>,
    ) -> Result<()> {
        self.stage("running", count);
        self.started = Instant::now();
        for index in 0..count {
            let start = self.device.mark()?;
            pass(state, index)?;
            let seconds = self.device.intervals(&[start, self.device.mark()?])?;
            if index < MAX_TIMED_PASSES {
                self.pass_seconds.extend(seconds);
            }
            let stopped = Instant::now();
            check(state, index)?;
            self.started += stopped.elapsed();
            self.progress.inc(1);
        }
        Ok(())
    }

    pub fn finish(&self, result: Outcome) -> Result<Report> {
        self.finish_then(|| Ok(result))
    }

    /// Ends the run, and only then works out its result, which so costs no time and no counts.
    pub fn finish_then(&self, result: impl FnOnce() -> Result<Outcome>) -> Result<Report> {
        let pass_seconds = [&self.pass_seconds[..], &self.device.intervals(&self.marks)?].concat();
        let seconds = self.started.elapsed().as_secs_f64();
        self.manager.synchronize()?;
        self.manager.finish_recording()?;
        Ok(Report {
            backend: self.manager.backend(),
            policy: self.manager.policy().to_string(),
            budget_bytes: self.manager.budget(self.device.stream().device())?,
            page_bytes: self.manager.page_size(),
            data_bytes: self.data_bytes,
            seconds,
            pass_seconds,
            stats: self.manager.stats().into(),
            waits: self.manager.waits().into(),
            result: result()?,
        })
    }
}
