//! How time and bookkeeping grow with ten times the pages, buffers or file:
//! `cargo bench --bench scaling`. Time is CPU time; memory is the heap's peak.
//!
//! "Bytes each" includes the logs and models of the default policy and prefetcher, which stop
//! growing at a few MiB. "Each added" is the growth from the smaller run to the larger.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use um::{Backend, Builder, Device, Manager, Result};
use um_core::backend::RegionId;
use um_core::engine::{Engine, Input, Ranges, RegionKind, Settings, Unlimited};
use um_core::{Access, Location, policy, prefetch};

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        HELD.fetch_sub(layout.size(), Relaxed);
        PEAK.fetch_max(HELD.fetch_add(size, Relaxed) + size, Relaxed);
        // SAFETY: as above.
        unsafe { System.realloc(start, layout, size) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// The mean seconds of some runs, and their peak bytes.
fn measure(run: &dyn Fn(u64) -> Result<()>, count: u64, runs: u32) -> Result<(f64, f64)> {
    let (start, before) = (cpu_seconds(), HELD.load(Relaxed));
    PEAK.store(before, Relaxed);
    (0..runs).try_for_each(|_| run(count))?;
    Ok(((cpu_seconds() - start) / f64::from(runs), (PEAK.load(Relaxed) - before) as f64))
}

/// The host fills `pages` pages, and the device makes three passes over them in half the room.
fn engine_passes(
    pages: u64,
    advisers: [&str; 2],
    access: Access,
    order: impl Fn(u64) -> u64,
) -> Result<()> {
    const PAGE: u64 = 64 << 10;
    let settings = Settings { depth: 4, ..Settings::new(PAGE, pages / 2 * PAGE) };
    let mut engine = Engine::new(settings, || {
        Ok((policy::by_name(advisers[0])?, prefetch::by_name(advisers[1])?))
    })?;
    let region = RegionId(0);
    engine.apply(
        &Input::Reserve { region, bytes: 1 << 43, kind: RegionKind::Paged },
        &mut Unlimited,
    )?;
    let filling = (0..pages).map(|page| (page, Location::Host, Access::Overwrite));
    let passes = (0..3 * pages).map(|turn| (order(turn) % pages, Device(0).into(), access));
    for (page, at, access) in filling.chain(passes) {
        let ranges = Ranges::from_elem((region.span(page * PAGE, PAGE), access), 1);
        engine.apply(&Input::Open { ticket: 0, at, ranges }, &mut Unlimited)?;
        engine.apply(&Input::Close(0), &mut Unlimited)?;
        engine.steps().for_each(drop);
    }
    Ok(())
}

fn scatter(turn: u64) -> u64 {
    let mixed = (turn ^ (turn >> 7)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ (mixed >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 24
}

fn simulator() -> Result<Manager> {
    Builder::new().backend(Backend::Sim).budget(16 << 20).build()
}

fn buffers(count: u64) -> Result<()> {
    let manager = simulator()?;
    let stream = manager.stream()?;
    let buffers =
        (0..count).map(|_| manager.alloc_from_slice(&[1u8; 4096])).collect::<Result<Vec<_>>>()?;
    buffers.iter().try_for_each(|buffer| buffer.lease(.., &stream)?.release())
}

fn main() -> Result<()> {
    let mut file = tempfile::NamedTempFile::new().expect("a temporary file");
    (0..640).for_each(|_| file.write_all(&[1; 1 << 20]).expect("room for 640 MiB"));
    let read_file = |mebibytes: u64| {
        let manager = simulator()?;
        let table = manager.map_file::<u8>(file.path(), 0, (mebibytes << 20) as usize)?;
        table.chunks(1, &manager.stream()?)?.try_for_each(|lease| lease?.release())
    };
    const DEFAULTS: [&str; 2] = ["auto", "auto"];
    type Case<'a> = (&'a str, u64, &'a dyn Fn(u64) -> Result<()>);
    let read_sweep = |pages| engine_passes(pages, DEFAULTS, Access::Read, |turn| turn);
    let write_sweep = |pages| engine_passes(pages, DEFAULTS, Access::Write, |turn| turn);
    let random_reads = |pages| engine_passes(pages, DEFAULTS, Access::Read, scatter);
    let plain_sweep = |pages| engine_passes(pages, ["lru", "none"], Access::Read, |turn| turn);
    let cases: [Case<'_>; 8] = [
        // First, while the file is still in the system's cache.
        ("MiB of file", 64, &read_file),
        ("pages, lru, no prefetch", 10_000, &plain_sweep),
        ("pages, read sweep", 10_000, &read_sweep),
        ("pages, read sweep", 30_000, &read_sweep),
        ("pages, write sweep", 30_000, &write_sweep),
        ("pages, random reads", 10_000, &random_reads),
        ("pages, random reads", 30_000, &random_reads),
        ("buffers of 4 KiB", 20_000, &buffers),
    ];
    println!(
        "{:>30} {:>9} {:>11} {:>12} {:>12} {:>12} {:>12}",
        "", "seconds", "bytes each", "10x: time", "10x: memory", "bytes each", "each added"
    );
    for (name, count, run) in cases {
        // A virtual machine's first touch of its memory is slow, and only the larger size would pay.
        run(10 * count)?;
        // Both sizes get the same work around the same moment, so a busy machine slows them alike.
        let (earlier, bytes) = measure(run, count, 5)?;
        let (more_seconds, more_bytes) = measure(run, 10 * count, 1)?;
        let seconds = earlier.midpoint(measure(run, count, 5)?.0);
        println!(
            "{:>30} {seconds:9.3} {:11.0} {:11.1}x {:11.1}x {:12.0} {:12.0}",
            format!("{count} {name}"),
            bytes / count as f64,
            more_seconds / seconds,
            more_bytes / bytes,
            more_bytes / (10 * count) as f64,
            (more_bytes - bytes) / (9 * count) as f64,
        );
    }
    Ok(())
}
