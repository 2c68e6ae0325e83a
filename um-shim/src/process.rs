//! Everything that is known of the program, and the beginning and end of its paging.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Once};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use um_exec::Settings;

use crate::abi::{Code, Outcome};
use crate::driver::ask;
use crate::pager::Pager;
use crate::pools::Pools;
use crate::reach::{Graphs, Holders, Kernels};
use crate::streams::Streams;
use crate::summary::{Notes, say, stop};

#[derive(Default)]
pub struct Process {
    /// Made by the first allocation, for that allocation's device.
    pub pager: Option<Pager>,
    pub streams: Streams,
    pub holders: Holders,
    pub kernels: Kernels,
    pub graphs: Graphs,
    pub pools: Pools,
    pub notes: Notes,
}

pub static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::inherited().unwrap_or_else(|error| stop(&error)));

/// Whether the program has reached the driver through this library.
pub static INTERCEPTED: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);

static PROCESS: LazyLock<Mutex<Process>> = LazyLock::new(|| {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    INTERCEPTED.store(true, Relaxed);
    // SAFETY: a child may store to an atomic, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Mutex::default()
});

/// `None` in a child that was forked after CUDA was in use. The driver refuses such a child's calls.
pub fn lock() -> Option<MutexGuard<'static, Process>> {
    (!FORKED.load(Relaxed)).then(|| PROCESS.lock())
}

impl Process {
    /// Starts paging on `device`, unless it has started on any.
    pub fn start(&mut self, device: i32) -> Outcome {
        if self.pager.is_none() {
            self.pager = Some(Pager::new(device)?);
            // Only now, so that it runs before the handlers of the driver and the runtime.
            static HOOK: Once = Once::new();
            // SAFETY: this library is never unloaded.
            HOOK.call_once(|| _ = unsafe { libc::atexit(report_at_exit) });
        }
        Ok(())
    }

    /// Writes the summary and the files. Paging goes on, for the program's own exit handlers.
    pub fn report(&mut self) {
        if let Some(pager) = &mut self.pager {
            let lost = self.streams.lasting_error() == Some(Code::ILLEGAL_ADDRESS);
            self.notes.report(pager, lost);
        }
    }
}

extern "C" fn report_at_exit() {
    if !FORKED.load(Relaxed) {
        // Another thread may be in a call that never returns.
        match PROCESS.try_lock_for(Duration::from_secs(5)) {
            Some(mut process) => process.report(),
            None => say("no summary: a thread is still in a CUDA call"),
        }
    }
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = report_bypass;

extern "C" fn report_bypass() {
    if !INTERCEPTED.load(Relaxed)
        && matches!(ask!(|out| cuDeviceGetCount(out)), Ok(_) | Err(Code::DEINITIALIZED))
    {
        say(
            "nothing was paged: the program bypassed um, by loading the CUDA driver from a path of \
             its own. Have it load libcuda.so.1 by name",
        );
    }
}
