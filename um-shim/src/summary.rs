//! What the user is told on the standard error stream.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use cpp_demangle::{DemangleOptions, Symbol};
use um::format_size;

use crate::abi::Code;
use crate::pager::Pager;
use crate::process::SETTINGS;

/// The exit status of a program that um stops.
const STOPPED: i32 = 125;
/// A program that frees less often than once in this many launches keeps its memory in a pool.
const LAUNCHES_A_FREE: u64 = 20;
/// The most kernels that one line names.
const NAMED: usize = 3;

/// The libraries that have a pool, and how to turn it off.
const POOLS: [(&str, &str); 3] = [
    ("libc10_cuda", "leave PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF unset"),
    ("/cupy/", "call cupy.cuda.set_allocator(None)"),
    ("/jaxlib/", "leave XLA_PYTHON_CLIENT_ALLOCATOR unset"),
];

pub fn say(text: impl Display) {
    let id = std::process::id();
    let who = if id == SETTINGS.first_process { String::new() } else { format!(" [{id}]") };
    // One write, so that the lines of several processes stay whole.
    let _ = std::io::stderr().write_all(format!("um exec{who}: {text}\n").as_bytes());
}

/// Ends the process, where going on could give a wrong result.
pub fn stop(why: &dyn Display) -> ! {
    let _ = std::io::stderr().write_all(format!("um exec: stopping: {why}\n").as_bytes());
    // SAFETY: null means every stream. Exit handlers are skipped, since they would call CUDA.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(STOPPED)
    }
}

/// If CUDA itself has failed, that is the program's error to see. After any other failure of the
/// manager the program is stopped, since many ignore what a launch returns.
pub fn failure(error: um::Error, of_cuda: Option<Code>) -> Code {
    of_cuda.unwrap_or_else(|| stop(&error))
}

#[derive(Default)]
pub struct Notes {
    said: BTreeSet<&'static str>,
    /// The bytes of each kind of allocation that was left to the driver, added up.
    pub unpaged: BTreeMap<&'static str, u64>,
    /// Kernels that named more than the budget: the most that each named, and its largest part.
    pub in_place: BTreeMap<String, (u64, u64)>,
    /// Kernels whose tables were read before each launch, and how often.
    pub read_first: BTreeMap<String, u64>,
    /// Time spent running kernels alone, and reading their tables.
    pub vetting: Duration,
}

impl Notes {
    /// Says something the first time that its topic comes up.
    pub fn say_once(&mut self, topic: &'static str, text: impl Display) {
        if self.said.insert(topic) {
            say(text);
        }
    }

    /// Finishes the files and says how the run went, unless that has been done.
    pub fn report(&mut self, pager: &mut Pager, lost: bool) {
        let Some(outputs) = pager.outputs.take() else { return };
        pager.next_turn();
        pager.heap.stop_working_ahead();
        if let Some(timer) = &mut pager.timer {
            timer.report(&pager.heap);
        }
        let (stats, waits) = (pager.manager.stats(), pager.manager.waits());
        say(format_args!(
            "peak {}, budget {}; moved {} to the device and {} to the host; waited {:.2} s for \
             pages and {:.2} s for checks",
            format_size(pager.peak_bytes),
            format_size(pager.budget),
            format_size(stats.bytes_to_device),
            format_size(stats.bytes_to_host),
            waits.host.max(waits.device).as_secs_f64(),
            self.vetting.as_secs_f64(),
        ));
        let pooled = stats.bytes_to_host > 0 && pager.frees < pager.turn / LAUNCHES_A_FREE;
        std::mem::take(self).advice(pooled).into_iter().for_each(say);
        if lost && pager.is_guarding() && !SETTINGS.check {
            say(
                "a kernel touched an address that was not mapped. If the program runs without um, \
                 --check names the kernel",
            );
        }
        if let Err(error) = outputs.finish(&pager.manager, pager.peak_bytes) {
            say(error);
        }
    }

    fn advice(self, pooled: bool) -> Vec<String> {
        let mut lines = Vec::new();
        let mapped = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        for (_, cure) in POOLS.iter().filter(|(library, _)| pooled && mapped.contains(library)) {
            lines.push(format!(
                "a pool hides the program's tensors, so freed ones move too: {cure}"
            ));
        }
        if let Some(&(bytes, largest)) = self.in_place.values().max() {
            lines.push(format!(
                "{} ran partly from host memory, which is slow: raise --budget above {}. Its \
                 largest allocation is {}; if that is a pool, allocate its parts singly",
                some_of(self.in_place.keys()),
                format_size(bytes),
                format_size(largest),
            ));
        }
        if !self.read_first.is_empty() {
            lines.push(format!(
                "{} launches waited for the device, to read the pointers that it had made for {}",
                self.read_first.values().sum::<u64>(),
                some_of(self.read_first.keys()),
            ));
        }
        for (what, bytes) in self.unpaged {
            lines.push(format!(
                "not paged, and outside the budget: {what}, {} in all",
                format_size(bytes)
            ));
        }
        lines
    }
}

/// A kernel's name as in its source, without template or other arguments.
fn readable(name: &str) -> String {
    let brief = DemangleOptions::new().no_params().no_return_type();
    let plain = Symbol::new(name).ok().and_then(|symbol| symbol.demangle_with_options(&brief).ok());
    let plain = plain.as_deref().unwrap_or(name);
    plain.chars().take_while(|letter| *letter != '<').take(100).collect()
}

fn some_of<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: BTreeSet<String> = names.map(|name| readable(name)).collect();
    let more = names.len().saturating_sub(NAMED);
    let shown: Vec<String> = names.into_iter().take(NAMED).collect();
    shown.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}
