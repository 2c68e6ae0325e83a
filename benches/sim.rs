//! The simulator's costs, each beside its baseline: `cargo bench --bench sim [PART]...`.
//!
//! The two sides of a ratio take turns, and each gives its best time, so that other load on the
//! machine spoils as little as possible.

use std::hint::black_box;
use std::sync::mpsc::channel;
use std::time::Instant;
use std::{mem, ptr, slice};

use um::sim::{SimOptions, launch};
use um::{Backend, Builder, ManagedBuffer, Manager, Result, Stream};

const TRIES: usize = 15;
const FAULT_PAGE: usize = 64 << 10;
const FAULT_PAGES: usize = 256;

fn main() -> Result<()> {
    let keys = SimOptions::default().uses_protection_keys();
    println!("protection keys: {}", if keys { "yes" } else { "no" });
    let chosen: Vec<String> = std::env::args().skip(1).filter(|a| !a.starts_with('-')).collect();
    type Part = fn() -> Result<()>;
    let parts: [(_, Part); 4] = [
        ("fault", fault_costs),
        ("sweep", || sweeps(512 << 20)),
        ("small-pages", || sweeps(64 << 20)),
        ("resident", resident_access),
    ];
    let wanted = |name: &str| chosen.is_empty() || chosen.iter().any(|choice| choice == name);
    parts.into_iter().filter(|(name, _)| wanted(name)).try_for_each(|(_, part)| part())
}

fn manager(budget: usize, page: usize, prefetch: &str) -> Result<Manager> {
    let builder = Builder::new().backend(Backend::Sim).prefetch(prefetch);
    builder.budget(budget as u64).page_size(page as u64).build()
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// The least of each figure over the tries.
fn best<const N: usize>(mut attempt: impl FnMut() -> Result<[f64; N]>) -> Result<[f64; N]> {
    (0..TRIES).try_fold([f64::INFINITY; N], |least, _| {
        let figures = attempt()?;
        Ok(std::array::from_fn(|n| least[n].min(figures[n])))
    })
}

/// The time that a kernel with no lease takes, from its launch to its end.
fn time_kernel(stream: &Stream, kernel: impl FnOnce() + Send + 'static) -> Result<f64> {
    let (start, (tell, told)) = (Instant::now(), channel());
    launch(stream, (), move |()| {
        kernel();
        tell.send(start.elapsed().as_secs_f64()).unwrap();
    })?;
    stream.synchronize()?;
    Ok(told.recv().unwrap())
}

/// One fault on each page, and a store to each 4 KiB of it.
fn store_to_pages(address: usize) {
    for offset in (0..FAULT_PAGES * FAULT_PAGE).step_by(4096) {
        // SAFETY: callers pass this much memory, which nothing else is using.
        unsafe { ((address + offset) as *mut u8).write_volatile(1) };
    }
}

/// The same stores, with a handler that only calls `mprotect`, on memory that is already filled.
fn bare_faults() -> f64 {
    const OPEN: i32 = libc::PROT_READ | libc::PROT_WRITE;
    extern "C" fn open_page(_: i32, info: &libc::siginfo_t, _: usize) {
        // SAFETY: only the first store to a page of the mapping below faults.
        unsafe { libc::mprotect(info.si_addr(), FAULT_PAGE, OPEN) };
    }
    let (bytes, flags) = (FAULT_PAGES * FAULT_PAGE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, and the simulator is idle while its handler is set aside.
    unsafe {
        let memory = libc::mmap(ptr::null_mut(), bytes, OPEN, flags, -1, 0);
        assert_ne!(memory, libc::MAP_FAILED);
        store_to_pages(memory as usize);
        let [mut ours, mut earlier]: [libc::sigaction; 2] = mem::zeroed();
        (ours.sa_sigaction, ours.sa_flags) = (open_page as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGSEGV, &ours, &mut earlier);
        libc::mprotect(memory, bytes, libc::PROT_NONE);
        let time = seconds(|| store_to_pages(memory as usize));
        libc::sigaction(libc::SIGSEGV, &earlier, ptr::null_mut());
        libc::munmap(memory, bytes);
        time
    }
}

/// Every fault copies its page. On the first pass of a manager it also allocates the frame.
fn fault_costs() -> Result<()> {
    let [bare, first, to_device, to_host] = best(|| {
        let manager = manager(2 * FAULT_PAGES * FAULT_PAGE, FAULT_PAGE, "none")?;
        let (mut buffer, stream) = (manager.alloc(FAULT_PAGES * FAULT_PAGE)?, manager.stream()?);
        buffer.fill(2u8)?;
        let address = buffer.unified_ptr()? as usize;
        let first = time_kernel(&stream, move || store_to_pages(address))?;
        let to_host = seconds(|| store_to_pages(address));
        let to_device = time_kernel(&stream, move || store_to_pages(address))?;
        let (stats, pages) = (manager.stats(), FAULT_PAGES as u64);
        assert_eq!((stats.faults, stats.host_faults), (2 * pages, pages));
        assert_eq!(stats.bytes_to_device + stats.bytes_to_host, 3 * pages * FAULT_PAGE as u64);
        Ok([bare_faults(), first, to_device, to_host])
    })?;
    let each = |time: f64| time * 1e6 / FAULT_PAGES as f64;
    println!("\nOne fault on a 64 KiB page (target: at most 6 x bare)");
    for (name, time) in [
        ("bare SIGSEGV + mprotect", bare),
        ("to the device", to_device),
        ("to the device, into a new frame", first),
        ("to the host", to_host),
    ] {
        println!("  {name:34}{:7.1} us {:6.2} x", each(time), time / bare);
    }
    Ok(())
}

#[inline(never)]
fn sum(words: &[u64]) -> u64 {
    words.iter().fold(0, |sum, word| sum.wrapping_add(*word))
}

/// The data is all ones.
fn check_sum(words: &[u64]) {
    assert_eq!(sum(black_box(words)), words.len() as u64);
}

fn ones(manager: &Manager, bytes: usize) -> Result<ManagedBuffer<u64>> {
    let mut buffer = manager.alloc(bytes / 8)?;
    buffer.fill(1)?;
    Ok(buffer)
}

fn sweep_by_leases(buffer: &ManagedBuffer<u64>, stream: &Stream) -> Result<f64> {
    let start = Instant::now();
    for chunk in buffer.chunks(1, stream)? {
        launch(stream, &chunk?, check_sum)?;
    }
    stream.synchronize()?;
    Ok(start.elapsed().as_secs_f64())
}

fn sweep_by_faults(buffer: &ManagedBuffer<u64>, stream: &Stream) -> Result<f64> {
    let (address, len) = (buffer.unified_ptr()? as usize, buffer.len());
    // SAFETY: the buffer outlives the kernel, and nothing writes to it.
    time_kernel(stream, move || check_sum(unsafe { slice::from_raw_parts(address as _, len) }))
}

/// The rate is the bytes migrated over the time of the whole pass, the kernel's reads included.
fn sweeps(budget: usize) -> Result<()> {
    let with_defaults = || Builder::new().backend(Backend::Sim).budget(budget as u64).build();
    println!(
        "\nRead sweep at twice a budget of {}, pages of {}",
        um::format_size(budget as u64),
        um::format_size(with_defaults()?.page_size())
    );
    let (source, mut target) = (vec![1u8; budget], vec![2u8; budget]);
    type Sweep = fn(&ManagedBuffer<u64>, &Stream) -> Result<f64>;
    for (name, sweep) in [("by leases", sweep_by_leases as Sweep), ("by faults", sweep_by_faults)] {
        let manager = with_defaults()?;
        let (buffer, stream) = (ones(&manager, 2 * budget)?, manager.stream()?);
        // The policy learns the cycle.
        (0..3).try_for_each(|_| sweep(&buffer, &stream).map(drop))?;
        let mut moved = 0;
        let [copying, migrating] = best(|| {
            let before = manager.stats().bytes_to_device;
            let time = sweep(&buffer, &stream)?;
            moved = manager.stats().bytes_to_device - before;
            manager.synchronize()?;
            let copying = seconds(|| black_box(&mut target).copy_from_slice(&source));
            Ok([copying / budget as f64, time / moved as f64])
        })?;
        println!(
            "  {name}: {:.2} GB/s, memcpy {:.2} GB/s, ratio {:.2} ({:.0}% of the data moves)",
            1e-9 / migrating,
            1e-9 / copying,
            copying / migrating,
            moved as f64 * 50.0 / budget as f64,
        );
    }
    Ok(())
}

fn resident_access() -> Result<()> {
    const BYTES: usize = 256 << 20;
    let manager = manager(2 * BYTES, 2 << 20, "auto")?;
    let (leased, raw, stream) = (ones(&manager, BYTES)?, ones(&manager, BYTES)?, manager.stream()?);
    let native = std::sync::Arc::new(vec![1u64; BYTES / 8]);
    let [native, leases, pointer] = best(|| {
        let words = native.clone();
        let native = time_kernel(&stream, move || check_sum(&words))?;
        Ok([native, sweep_by_leases(&leased, &stream)?, sweep_by_faults(&raw, &stream)?])
    })?;
    println!("\nReading 256 MiB that is resident (target: native speed)");
    for (name, time) in [("a Vec", native), ("by leases", leases), ("by pointer", pointer)] {
        let rate = BYTES as f64 * 1e-9 / time;
        println!("  {name:34}{rate:7.2} GB/s {:4.2} x the time", time / native);
    }
    Ok(())
}
