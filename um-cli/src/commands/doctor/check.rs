//! `um doctor --check`: a real kernel over twice a small budget, in each way that data can reach it.

use std::io::Write;

use indicatif::ProgressBar;
use serde::Serialize;
use um::{Advice, Backend, Error, ErrorKind, Manager, Result};

use super::{builder, text};
use crate::device::Device;
use crate::harness::{Paged, Reach, check_total};
use crate::workloads::sweep::Sweep;

const FRAMES: u64 = 16;

type Check = fn(&Manager) -> Result<()>;

const CHECKS: [(&str, Check); 6] = [
    ("paging", paging),
    ("oversize lease", oversize_lease),
    ("raw pointers", |manager| sweep(&mut filled(manager, Reach::Faults)?)),
    ("advice", advice),
    ("discard", discard),
    ("file", file),
];

/// The checks that a platform may lack. A back end must pass the rest.
const OPTIONAL: [&str; 2] = ["oversize lease", "raw pointers"];

#[derive(Serialize)]
pub struct Checked {
    backend: String,
    passed: bool,
    checks: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    name: &'static str,
    outcome: &'static str,
    reason: Option<String>,
}

impl Entry {
    fn new(name: &'static str, result: Result<()>) -> Self {
        let outcome = match &result {
            Ok(()) => "passed",
            Err(why) if why.kind() == ErrorKind::Unsupported && OPTIONAL.contains(&name) => {
                "skipped"
            }
            Err(_) => "failed",
        };
        Self { name, outcome, reason: result.err().map(|why| why.to_string()) }
    }
}

impl Checked {
    pub fn first_failure(&self) -> Option<&str> {
        self.checks.iter().find(|entry| entry.outcome == "failed")?.reason.as_deref()
    }

    pub fn text(&self) -> String {
        let rows = self.checks.iter().map(|entry| match &entry.reason {
            Some(why) => text::row(entry.name, &format!("{}: {why}", entry.outcome)),
            None => text::row(entry.name, entry.outcome),
        });
        format!("Self-test of {}\n{}", self.backend, rows.collect::<String>())
    }
}

pub fn run(backend: Backend) -> Checked {
    // The page size that a small budget gets is the back end's least.
    let started = builder().backend(backend).budget(8 << 20).build().and_then(|sizer| {
        let page = sizer.page_size();
        builder().backend(backend).page_size(page).budget(FRAMES * page).build()
    });
    let mut checks = vec![Entry::new("start", started.clone().map(drop))];
    if let Ok(manager) = &started {
        checks.extend(CHECKS.map(|(name, check)| Entry::new(name, check(manager))));
    }
    Checked {
        backend: started.map_or(backend.to_string(), |manager| manager.backend().into()),
        passed: checks.iter().all(|entry| entry.outcome != "failed"),
        checks,
    }
}

fn require(holds: bool, otherwise: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Error::new(ErrorKind::Kernel, otherwise))
}

fn data_bytes(manager: &Manager) -> usize {
    (2 * FRAMES * manager.page_size()) as usize
}

/// A buffer whose words hold their own index, and the device that its kernels run on.
fn filled(manager: &Manager, reach: Reach) -> Result<(Paged, Device)> {
    let device = Device::new(manager)?;
    let mut data = Paged::new(manager.alloc(data_bytes(manager))?, &device, reach);
    data.fill(&|index| index as u32, &ProgressBar::hidden())?;
    Ok((data, device))
}

/// Adds 1 to every word twice, and compares what the kernels and then the host see.
fn sweep((data, device): &mut (Paged, Device)) -> Result<()> {
    let mut job = Sweep::new(device, 1)?;
    data.pass(&mut job)?;
    data.pass(&mut job)?;
    let count = data.buffer.len() as u64 / 4;
    check_total(job.total()?, count * count)?;
    let view = data.buffer.read(..)?;
    let mut words = bytemuck::cast_slice::<u8, u32>(&view).iter().zip(2..);
    require(words.all(|(word, expected)| *word == expected), "the host read back wrong words")
}

fn paging(manager: &Manager) -> Result<()> {
    sweep(&mut filled(manager, Reach::Chunks(None))?)?;
    let stats = manager.stats();
    require(stats.evictions > 0, "no page was evicted")?;
    require(stats.peak_resident_bytes <= FRAMES * manager.page_size(), "the budget was passed")
}

fn oversize_lease(manager: &Manager) -> Result<()> {
    sweep(&mut filled(manager, Reach::Whole)?).map_err(|why| match why.kind() {
        // That is how a platform that cannot map host pages in place refuses it.
        ErrorKind::OutOfDeviceMemory => Error::new(ErrorKind::Unsupported, why.to_string()),
        _ => why,
    })
}

fn advice(manager: &Manager) -> Result<()> {
    let (mut subject, page) = (filled(manager, Reach::Chunks(None))?, manager.page_size() as usize);
    let gpu = um::Device(0);
    let all = [
        Advice::ReadMostly,
        Advice::PreferredLocation(gpu.into()),
        Advice::AccessedBy(gpu),
        Advice::Pin(gpu),
    ];
    let (buffer, ignored) = (&subject.0.buffer, manager.stats().ignored_hints);
    for (index, advice) in all.into_iter().enumerate() {
        buffer.advise(index * page..(index + 1) * page, advice)?;
    }
    if manager.backend() == "cuda-managed" && manager.stats().ignored_hints == ignored {
        let held = um::cuda::range_attributes(buffer, ..page)?;
        require(held.read_mostly, "the driver did not keep the advice")?;
    }
    sweep(&mut subject)?;
    all.into_iter().try_for_each(|advice| subject.0.buffer.unadvise(.., advice))
}

fn discard(manager: &Manager) -> Result<()> {
    let (mut data, device) = filled(manager, Reach::Chunks(None))?;
    data.pass(&mut Sweep::new(&device, 1)?)?;
    data.buffer.discard(4..)?;
    let mut job = Sweep::new(&device, 0)?;
    data.pass(&mut job)?;
    check_total(job.total()?, 1)
}

fn file(manager: &Manager) -> Result<()> {
    let unwritable =
        |cause| Error::with_source(ErrorKind::Io, "cannot write a temporary file", cause);
    let count = data_bytes(manager) as u64 / 4;
    let words: Vec<u32> = (1..=count as u32).collect();
    let mut file = tempfile::NamedTempFile::new().map_err(unwritable)?;
    file.write_all(bytemuck::cast_slice(&words)).map_err(unwritable)?;

    let device = Device::new(manager)?;
    let mut data =
        Paged::new(manager.map_file(&file, 0, data_bytes(manager))?, &device, Reach::Chunks(None));
    let mut job = Sweep::new(&device, 0)?;
    data.pass(&mut job)?;
    data.pass(&mut job)?;
    check_total(job.total()?, count * (count + 1))
}
