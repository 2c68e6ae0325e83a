//! Runs the cases made of passes, each beside its baselines and floor.
//!
//! Making pinned pages takes longer than the passes do, so cases share the host's copy of the data,
//! their buffer, their file and their baselines wherever they can.

use std::os::unix::fs::FileExt;

use indicatif::ProgressBar;
use rayon::prelude::*;
use tempfile::NamedTempFile;
use um::{Backend, Builder, Error, ErrorKind, Manager, Pack, Result};
use um_pack::samples::Kind as Data;

use super::Args;
use super::baselines::{self, Baselines};
use super::cases::{Source, Work};
use super::host::{HostData, word};
use super::link::Link;
use super::report::{Floor, Paging};
use super::trial::{Passes, Timing, Trial};
use crate::device::Device;
use crate::harness::{Paged, Reach, check_fits};
use crate::workloads::gather::Gather;
use crate::workloads::table::Table;

/// A manager with the data in one buffer.
struct Loaded {
    data: Paged,
    device: Device,
    manager: Manager,
    bytes: usize,
}

pub struct Rig<'a> {
    args: &'a Args,
    backend: Backend,
    /// For the baselines.
    device: Device,
    budget: u64,
    link: Link,
    host: Option<HostData>,
    host_bytes: usize,
    loaded: Option<Loaded>,
    file: Option<NamedTempFile>,
    known: Vec<(Work, usize, Baselines)>,
}

impl<'a> Rig<'a> {
    /// Measures the link. `host_bytes` is the most data that a case with baselines will have.
    pub fn new(
        args: &'a Args,
        device: Device,
        backend: Backend,
        budget: u64,
        host_bytes: u64,
    ) -> Result<Self> {
        let link_bytes = budget.min(1 << 30) as usize;
        let host_bytes = link_bytes.max(host_bytes as usize);
        let mut host = HostData::new(&device, host_bytes)?;
        let link = Link::measure(&device, &mut host, link_bytes)?;
        let (host, known) = (Some(host), Vec::new());
        Ok(Self {
            args,
            backend,
            device,
            budget,
            link,
            host,
            host_bytes,
            loaded: None,
            file: None,
            known,
        })
    }

    pub fn link(&self) -> Link {
        self.link
    }

    /// Frees all the data. A case that failed may have left it changed.
    pub fn clear(&mut self) {
        (self.loaded, self.host, self.file) = (None, None, None);
    }

    /// A new manager, with the card to itself.
    pub fn alone(&mut self) -> Result<Manager> {
        self.loaded = None;
        self.builder().build()
    }

    fn builder(&self) -> Builder {
        self.args.paging.builder().backend(self.backend).budget(self.budget)
    }

    fn host(&mut self) -> Result<&mut HostData> {
        match &mut self.host {
            Some(host) => Ok(host),
            none => Ok(none.insert(HostData::new(&self.device, self.host_bytes)?)),
        }
    }

    /// Enough passes of about this length for a steady figure.
    fn passes(&self, seconds: f64) -> Passes {
        let timed = self.args.passes.unwrap_or((0.4 / seconds).clamp(3.0, 50.0) as u64);
        Passes { warm: self.args.warm_up, timed }
    }

    /// The least time that the link needs for a pass over plain pages.
    fn transfer(&self, work: Work, bytes: usize) -> f64 {
        let outside = bytes.saturating_sub(self.budget as usize) as f64;
        let Link { to_device, to_host, both_ways, .. } = self.link;
        let out = if work == Work::ReadWrite { outside } else { 0.0 };
        (outside / to_device).max(out / to_host).max((outside + out) / both_ways)
    }

    pub fn measure(&mut self, work: Work, source: Source, quarters: u64) -> Result<Paging> {
        let bytes = (self.budget / 4 * quarters) as usize;
        let in_file = matches!(source, Source::RegisteredFile | Source::RingFile);
        self.loaded.take_if(|loaded| in_file || loaded.bytes != bytes);
        self.file.take_if(|_| !in_file);
        let device = self.link.device;
        let (mut transfer, mut k, mut picks) = (self.transfer(work, bytes), None, Vec::new());
        let mut trial = match work {
            Work::Read => Trial::sweep(bytes, self.sum(bytes)?, false),
            Work::ReadWrite => Trial::sweep(bytes, self.sum(bytes)?, true),
            Work::Kmeans => Trial::kmeans(bytes, *k.insert(self.choose_k(bytes, transfer)?)),
            Work::Gather(kind) => {
                let rows = bytes as u64 / Gather::ROW_BYTES;
                picks = kind.draw(rows as usize / 16, rows);
                Trial::gather(bytes, picks.clone())
            }
        };
        let passes = match work {
            // Every way runs as many passes, so they are few.
            Work::Kmeans => self.passes(0.1),
            Work::Gather(_) => self.passes(transfer / 4.0),
            _ => self.passes(transfer.max(bytes as f64 / device)),
        };
        let baselines = self.baselines(work, &mut trial, passes)?;

        let mut loaded = self.load(source, bytes)?;
        let page_bytes = loaded.manager.page_size();
        if let Work::Gather(_) = work {
            // On the simulator, reading in place costs nothing extra.
            transfer =
                baselines.in_place.unwrap_or(0.0) * share_outside(&picks, page_bytes, self.budget);
        }
        let timing = loaded.time(&mut trial, passes)?;
        if !in_file {
            self.loaded = Some(loaded);
        }
        // Where the data outgrows the card, a sweep's resident time follows from the device's rate.
        let resident = baselines.resident.unwrap_or(bytes as f64 / device);
        let floor = Floor::new(bytes, &timing, resident, transfer);
        let (data_bytes, budget_bytes) = (bytes as u64, self.budget);
        Ok(Paging { data_bytes, budget_bytes, page_bytes, timing, floor, baselines, k })
    }

    /// A sweep with packing on, unless the user has set that, and if `compared` with it off too.
    pub fn packed(
        &mut self,
        data: Data,
        work: Work,
        quarters: u64,
        compared: bool,
    ) -> Result<Paging> {
        // No two pages start at the same place in it.
        const SAMPLE_WORDS: u64 = 4_000_037;
        self.clear();
        let bytes = (self.budget / 4 * quarters) as usize;
        let sample = data.generate(bytes.min(4 * SAMPLE_WORDS as usize), 0);
        let words = sample.as_chunks().0;
        let word = |index: u64| u32::from_le_bytes(words[(index % SAMPLE_WORDS) as usize]);
        let (transfer, resident) = (self.transfer(work, bytes), bytes as f64 / self.link.device);
        let mut passes = self.passes(transfer.max(resident) / 2.0);
        // A page that the host wrote is sent back packed only once it has been fetched twice.
        passes.warm += 2;
        let time = |pack: Pack| {
            let manager = self.builder().pack(pack).build()?;
            let (mut loaded, sum) =
                Loaded::generate(manager, bytes, self.reach(Source::Chunks), &word)?;
            let timing =
                loaded.time(&mut Trial::sweep(bytes, sum, work == Work::ReadWrite), passes)?;
            Ok::<_, Error>((timing, loaded.manager.page_size()))
        };
        let unpacked =
            compared.then(|| time(Pack::Off)).transpose()?.map(|(timing, _)| timing.seconds);
        let (timing, page_bytes) = time(self.args.paging.pack.unwrap_or(Pack::On))?;
        let floor = Floor::new(bytes, &timing, resident, transfer);
        let (data_bytes, budget_bytes) = (bytes as u64, self.budget);
        let baselines = Baselines { unpacked, ..Baselines::default() };
        Ok(Paging { data_bytes, budget_bytes, page_bytes, timing, floor, baselines, k: None })
    }

    /// A read sweep under the default budget, with the data in RAM only once.
    pub fn beyond_card(&mut self) -> Result<Paging> {
        self.clear();
        let bytes = match (self.args.size, self.device.gpu()) {
            (Some(bytes), _) => bytes,
            (None, Some(gpu)) => gpu.total_bytes()? / 5 * 6,
            (None, None) => return Err(Error::invalid("there is no card to exceed; give --size")),
        };
        let bytes = bytes.next_multiple_of(4) as usize;
        let manager = match self.args.budget {
            Some(_) => self.builder().build()?,
            None => self.args.paging.builder().backend(self.backend).build()?,
        };
        let (budget, page_bytes) = (manager.budget(um::Device(0))?, manager.page_size());
        let (mut loaded, sum) =
            Loaded::generate(manager, bytes, self.reach(Source::Chunks), &word)?;
        let transfer = bytes.saturating_sub(budget as usize) as f64 / self.link.to_device;
        let timing = loaded.time(&mut Trial::sweep(bytes, sum, false), self.passes(transfer))?;
        let floor = Floor::new(bytes, &timing, bytes as f64 / self.link.device, transfer);
        let (data_bytes, baselines) = (bytes as u64, Baselines::default());
        Ok(Paging {
            data_bytes,
            budget_bytes: budget,
            page_bytes,
            timing,
            floor,
            baselines,
            k: None,
        })
    }

    fn sum(&mut self, bytes: usize) -> Result<u64> {
        let words: &[u32] = bytemuck::cast_slice(self.host()?.first(bytes)?);
        let sums =
            words.par_chunks(1 << 20).map(|words| words.iter().copied().map(u64::from).sum());
        Ok(sums.reduce(|| 0, u64::wrapping_add))
    }

    /// The K at which a resident pass over `bytes` takes about `seconds`, from two short trials.
    fn choose_k(&mut self, bytes: usize, seconds: f64) -> Result<u64> {
        // The GPU kernel takes centres 32 at a time, so only multiples of that differ.
        let step = if self.device.gpu().is_some() { 32 } else { 1 };
        let (device, sample) = (self.device.clone(), bytes / 8);
        let mut time = |k| {
            let (mut trial, passes) = (Trial::kmeans(sample, k), Passes { warm: 1, timed: 2 });
            baselines::resident(&device, self.host()?, &mut trial, passes).map(|time| 8.0 * time)
        };
        let (one, four) = (time(step)?, time(4 * step)?);
        let steps = 1.0 + (seconds - one) / ((four - one) / 3.0).max(one / 100.0);
        let rows = bytes as u64 / Table::GENERATED_ROW_BYTES;
        Ok(((steps.round() as u64).clamp(1, 256) * step).min(rows))
    }

    fn baselines(&mut self, work: Work, trial: &mut Trial, passes: Passes) -> Result<Baselines> {
        if let Some(known) =
            self.known.iter().find(|known| (known.0, known.1) == (work, trial.bytes))
        {
            return Ok(known.2);
        }
        // These ways learn nothing, so one pass warms them up.
        let slow = match work {
            Work::Kmeans => passes,
            _ => Passes { warm: 1, timed: 2 },
        };
        let (device, budget) = (self.device.clone(), self.budget as usize);
        let managed = self.backend == Backend::CudaManaged;
        let host = self.host()?;
        let mut found = Baselines::default();
        match baselines::resident(&device, host, trial, passes) {
            Err(error) if error.kind() == ErrorKind::OutOfDeviceMemory && work == Work::Read => {}
            seconds => found.resident = Some(seconds?),
        }
        if let Some(gpu) = device.gpu() {
            found.double_buffered =
                Some(baselines::double_buffered(&device, gpu, host, trial, slow)?);
            let in_place = if matches!(work, Work::Gather(_)) { passes } else { slow };
            found.in_place = Some(baselines::in_place(&device, host, trial, in_place)?);
            if managed {
                let seconds = baselines::demand_paged(&device, gpu, host, trial, slow, budget)?;
                found.demand_paged = Some(seconds);
            }
        }
        self.known.push((work, trial.bytes, found));
        Ok(found)
    }

    fn reach(&self, source: Source) -> Reach {
        if source == Source::OneLease {
            Reach::Whole
        } else {
            Reach::Chunks(self.args.paging.chunk)
        }
    }

    fn load(&mut self, source: Source, bytes: usize) -> Result<Loaded> {
        let reach = self.reach(source);
        let pinned_limit = match source {
            Source::RegisteredFile => 2 * bytes as u64,
            Source::RingFile => self.budget / 16,
            _ => {
                let Some(mut loaded) = self.loaded.take() else {
                    return Ok(Loaded::generate(self.builder().build()?, bytes, reach, &word)?.0);
                };
                loaded.data.reach = reach;
                return Ok(loaded);
            }
        };
        let manager = self.builder().pinned_limit(pinned_limit).build()?;
        let file = match self.file.take() {
            Some(file) => file,
            None => self.write_file(bytes)?,
        };
        let buffer = manager.map_file(self.file.insert(file).path(), 0, bytes)?;
        let device = Device::new(&manager)?;
        Ok(Loaded { data: Paged::new(buffer, &device, reach), device, manager, bytes })
    }

    fn write_file(&mut self, bytes: usize) -> Result<NamedTempFile> {
        const PIECE: usize = 64 << 20;
        let folder = self.args.dir.clone().unwrap_or_else(std::env::temp_dir);
        let failed = |cause| {
            let (size, folder) = (um::format_size(bytes as u64), folder.display());
            let message = format!("cannot write {size} in {folder} (--dir chooses another place)");
            Error::with_source(ErrorKind::Io, message, cause)
        };
        let file = NamedTempFile::with_prefix_in("um-bench-", &folder).map_err(failed)?;
        let mut pieces = self.host()?.first(bytes)?.chunks(PIECE).zip((0..).step_by(PIECE));
        pieces
            .try_for_each(|(piece, at)| file.as_file().write_all_at(piece, at))
            .map_err(failed)?;
        Ok(file)
    }
}

impl Loaded {
    /// Also returns the sum of the words.
    fn generate(
        manager: Manager,
        bytes: usize,
        reach: Reach,
        word: &(impl Fn(u64) -> u32 + Sync),
    ) -> Result<(Self, u64)> {
        let device = Device::new(&manager)?;
        let mut data = Paged::new(manager.alloc(bytes)?, &device, reach);
        let sum = if bytes as u64 <= manager.host_limit() {
            data.fill(word, &ProgressBar::hidden())?
        } else {
            check_fits(
                &manager,
                "the data beyond the budget",
                (bytes as u64).saturating_sub(manager.budget(um::Device(0))?),
            )?;
            data.fill_through_device(word)?
        };
        Ok((Self { data, device, manager, bytes }, sum))
    }

    fn time(&mut self, trial: &mut Trial, passes: Passes) -> Result<Timing> {
        trial.time(&self.device, passes, Some(&self.manager), &mut |job| self.data.pass(job))
    }
}

/// The share of the picks that miss when the budget holds the most picked pages.
fn share_outside(picks: &[u64], page_bytes: u64, budget: u64) -> f64 {
    let page = |row: &u64| (row * Gather::ROW_BYTES / page_bytes) as usize;
    let mut counts = vec![0; picks.iter().map(page).max().unwrap_or(0) + 1];
    picks.iter().for_each(|row| counts[page(row)] += 1);
    counts.sort_unstable();
    counts.iter().rev().skip((budget / page_bytes) as usize).sum::<u64>() as f64
        / picks.len() as f64
}
