//! One test's hold on a target: managers sized in pages, kernels, and the checks at its end.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Once, mpsc};
use std::time::Duration;

use cudarc::driver::sys::culib;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use um::{Builder, Lease, LeaseMut, ManagedBuffer, ManagedSlice, Manager, Pack, Result, Stream};
use um_standin::Session;

use super::kernels::{Kernels, register_with_stand_in};
use super::target::Target;
use super::{FRAMES, Kernel, Outcome, needs, on_real_card, pattern};

/// A test that shows no progress for this long has hung.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Rig {
    pub target: &'static Target,
    /// The page size in bytes.
    pub page_bytes: u64,
    /// The page size in items.
    pub page: usize,
    pub kernels: Kernels,
    /// What to print if the test hangs.
    pub label: Mutex<String>,
    progress: AtomicU64,
    /// The budgets of the managers made since the last check, and the most that this has been.
    allowance: Mutex<(u64, u64)>,
    leaks: AtomicBool,
    session: Option<Session>,
}

impl Rig {
    pub fn new(target: &'static Target, name: String) -> Self {
        assert_eq!(target.is_real(), on_real_card(), "UM_TEST_GPU=1 is for the gpu tests alone");
        let session = target.suits(needs::STAND_IN).then(|| {
            let session = um_standin::session(&format!("granularity=4KiB,{}", target.driver));
            // SAFETY: the symbol is only looked up.
            let marker = unsafe { culib().get::<*const u8>(b"um_standin_marker") };
            assert!(marker.is_ok(), "the loaded driver is not the stand-in");
            register_with_stand_in();
            session
        });
        if target.is_real() {
            static STARTED: Once = Once::new();
            STARTED.call_once(|| um::cuda::warm_up(0).join().unwrap().unwrap());
        }
        let page_bytes = match target.backend {
            _ if target.is_real() => 2 << 20,
            um::Backend::CudaManaged => 64 << 10,
            _ => 8 << 10,
        };
        Self {
            target,
            page_bytes,
            page: page_bytes as usize / size_of::<u64>(),
            kernels: Kernels::default(),
            label: Mutex::new(name),
            progress: AtomicU64::new(0),
            allowance: Mutex::default(),
            leaks: AtomicBool::new(false),
            session,
        }
    }

    pub fn has(&self, needs: u32) -> bool {
        self.target.suits(needs)
    }

    pub fn driver(&self) -> &Session {
        self.session.as_ref().expect("the case must be listed as needing the stand-in")
    }

    pub fn bytes(&self, pages: usize) -> u64 {
        pages as u64 * self.page_bytes
    }

    /// The items of these pages.
    pub fn pages(&self, pages: Range<usize>) -> Range<usize> {
        pages.start * self.page..pages.end * self.page
    }

    /// Lets the test hold this much more of each device.
    pub fn allow(&self, bytes: u64) {
        let (now, most) = &mut *self.allowance.lock();
        *now += bytes;
        *most = (*most).max(*now);
    }

    /// The default settings, with a budget of this many pages.
    pub fn builder(&self, frames: usize) -> Builder {
        self.allow(self.bytes(frames));
        let pack = if self.has(needs::PACKS) { Pack::On } else { Pack::Off };
        let builder = Builder::new().backend(self.target.backend).synchronous(false).pack(pack);
        builder.page_size(self.page_bytes).budget(self.bytes(frames))
    }

    /// Settings whose counts can be worked out by hand.
    pub fn textbook(&self) -> Builder {
        self.builder(FRAMES).policy("lru").prefetch("none").depth(0)
    }

    pub fn start(&self, builder: Builder) -> Result<(Manager, Stream)> {
        let manager = builder.build()?;
        manager.stream().map(|stream| (manager, stream))
    }

    /// A manager with the default settings and the usual budget.
    pub fn usual(&self) -> Result<(Manager, Stream)> {
        self.start(self.builder(FRAMES))
    }

    /// A buffer of this many pages, filled on the host, and a copy of its items.
    pub fn filled(&self, on: &Manager, pages: usize) -> Result<(ManagedBuffer<u64>, Vec<u64>)> {
        let items = pattern(pages * self.page, self.tick());
        on.alloc_from_slice(&items).map(|buffer| (buffer, items))
    }

    /// A file with `items` after `offset` other bytes.
    pub fn file(&self, offset: usize, items: &[u64]) -> Outcome<NamedTempFile> {
        let mut file = NamedTempFile::new()?;
        file.write_all(&vec![0xEE; offset])?;
        file.write_all(bytemuck::cast_slice(items))?;
        Ok(file)
    }

    pub fn add(&self, lease: &mut LeaseMut<'_, u64>, amount: u64) -> Result<()> {
        let at = lease.as_mut_ptr() as u64;
        // SAFETY: the lease is open, on this stream.
        unsafe {
            self.kernels.launch(Kernel::Add, lease.stream(), [at, at, lease.len() as u64, amount])
        }
    }

    /// Queues a kernel that reads one lease and writes another.
    pub fn run(
        &self,
        kernel: Kernel,
        to: &mut LeaseMut<'_, u64>,
        from: &Lease<'_, u64>,
    ) -> Result<()> {
        assert_eq!(to.len(), if kernel == Kernel::Checksum { 1 } else { from.len() });
        let args = [to.as_mut_ptr() as u64, from.as_ptr() as u64, from.len() as u64, 0];
        // SAFETY: the leases are open, and the cases take both for one stream.
        unsafe { self.kernels.launch(kernel, from.stream(), args) }
    }

    /// Makes the stream's next kernel late enough for a missing fence to show.
    pub fn delay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: it touches no memory.
        unsafe { self.kernels.launch(Kernel::Delay, stream, [0, 0, 0, 20_000]) }
    }

    /// Adds to every item, with a lease for each page.
    pub fn sweep(&self, buffer: &mut ManagedSlice<u64>, amount: u64, on: &Stream) -> Result<()> {
        let mut chunks = buffer.chunks_mut(1, on)?.bytes(self.page_bytes);
        chunks.try_for_each(|lease| self.add(&mut lease?, amount))
    }

    /// Takes a read lease on each page in turn.
    pub fn touch(&self, buffer: &ManagedSlice<u64>, on: &Stream) -> Result<()> {
        buffer.chunks(1, on)?.bytes(self.page_bytes).try_for_each(|lease| lease?.release())
    }

    /// Checks what a kernel sees, with a lease for each `pages` pages. It uses a page of its own.
    #[track_caller]
    pub fn assert_kernels_see(
        &self,
        buffer: &ManagedSlice<u64>,
        expected: &[u64],
        pages: usize,
        on: &Stream,
    ) {
        let (manager, step) = (buffer.manager(), pages * self.page);
        let expected: Vec<u64> = expected.chunks(step).map(super::checksum).collect();
        let mut sums = manager.alloc(buffer.len().div_ceil(step)).unwrap();
        for at in 0..sums.len() {
            let part = buffer.request(at * step..buffer.len().min((at + 1) * step));
            let (from, mut to) = manager.lease((part, sums.request_mut(at..=at)), on).unwrap();
            self.run(Kernel::Checksum, &mut to, &from).unwrap();
        }
        super::assert_holds(&sums, &expected);
    }

    pub fn expect_leaks(&self) {
        self.leaks.store(true, Relaxed);
    }

    /// Tells the watchdog that the test is alive. Each call returns another number.
    pub fn tick(&self) -> u64 {
        self.progress.fetch_add(1, Relaxed)
    }

    /// With every manager dropped: no rule of the driver was broken, nothing is left, and no device
    /// ever held more than the budgets.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.kernels.unload();
        let (now, most) = &mut *self.allowance.lock();
        *now = 0;
        if let Some(driver) = &self.session {
            if self.leaks.load(Relaxed) {
                return assert_eq!(driver.take_violations(), [""; 0]);
            }
            driver.assert_clean();
            for peak in [0, 1].map(|device| driver.device_memory(device).peak) {
                assert!(peak <= *most, "a device held {peak} bytes, with budgets of {most}");
            }
        }
    }
}

/// Runs a test on a new thread, which has no CUDA context left from another test. If it hangs, the
/// process ends, since threads cannot be stopped.
pub fn watchdog<T: Send>(rig: &Rig, test: impl FnOnce() -> T + Send) -> T {
    let (alive, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let running = scope.spawn(move || {
            let _alive = alive;
            test()
        });
        let mut seen = 0;
        while ended.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            if std::mem::replace(&mut seen, rig.progress.load(Relaxed)) == seen {
                eprintln!("\nHUNG: {}", rig.label.lock());
                std::process::abort();
            }
        }
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
