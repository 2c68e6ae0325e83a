//! The driver's state, and the path that every call takes: checks, injected failures, the log.
//!
//! One lock guards everything. It is released while a kernel or host function runs and while a
//! thread waits, so a slow kernel holds up only the work that depends on it.

mod abi;
mod block;
mod capture;
mod context;
mod copy;
mod device;
mod foreign;
mod functions;
mod gather;
mod graph;
pub(crate) mod kernel;
mod managed;
mod memory;
mod module;
mod order;
mod packing;
mod pointer;
mod pool;
pub(crate) mod queue;
mod races;
mod space;
mod stream;
pub(crate) mod table;
mod texture;
mod vmm;

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

use crate::config::Config;
use crate::{Call, Code, Wait};
use table::{Function, Needs};

const LOG_LIMIT: usize = 100_000;

pub(crate) type Driver = MutexGuard<'static, State>;
pub(crate) type Outcome<T = ()> = Result<T, Code>;

#[derive(Default)]
pub(crate) struct State {
    pub config: Config,
    pub log: VecDeque<Call>,
    pub violations: Vec<String>,
    pub contexts: BTreeMap<u64, context::Context>,
    pub streams: BTreeMap<u64, queue::Stream>,
    pub waits: VecDeque<Wait>,
    pub memory: space::Space,
    events: BTreeMap<u64, stream::Event>,
    programs: module::Programs,
    /// The address of each variable, by module, device and name.
    variables: BTreeMap<(u64, usize, String), u64>,
    textures: BTreeMap<u64, texture::Resource>,
    pools: BTreeMap<u64, pool::Pool>,
    graphs: graph::Graphs,
    captures: BTreeMap<u64, capture::Capture>,
    order: order::Order,
    /// For each context, the work of its streams that are gone.
    destroyed: BTreeMap<u64, order::Clock>,
    /// The logical time of the work whose race was last reported.
    last_racer: u64,
    calls_since_reset: u64,
    initialized: bool,
    /// Logical time, which also numbers handles so that none is ever reused.
    clock: u64,
    /// What the running call adds to its entry in the log.
    logged_entries: Vec<u64>,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
    let mut state = State { config: Config::from_environment(), ..State::default() };
    gather::add_kernels(&mut state);
    state.add_packing_kernels();
    Mutex::new(state)
});

/// The process that called `cuInit`, or 0.
static STARTED_IN: AtomicU32 = AtomicU32::new(0);

pub(crate) fn lock() -> Driver {
    STATE.lock()
}

/// Forgets all but what programs keep in statics: primary contexts, modules and kernels.
pub(crate) fn reset() {
    let mut d = lock();
    queue::wait_until_idle(&mut d);
    let mut old = std::mem::take(&mut *d);
    old.contexts.retain(|_, context| context.survives_reset());
    *d = State {
        config: Config::from_environment(),
        contexts: old.contexts,
        programs: old.programs,
        initialized: old.initialized,
        clock: old.clock,
        ..State::default()
    };
}

pub(crate) fn call(function: &Function, words: &[u64]) -> Code {
    // The driver does not survive a fork, and its lock may be held by a thread that did not either.
    if function.needs != Needs::Unlogged
        && ![0, std::process::id()].contains(&STARTED_IN.load(Relaxed))
    {
        eprintln!("stand-in driver: {} in a forked process", function.name);
        return Code::NOT_INITIALIZED;
    }
    let mut d = lock();
    queue::take_waits();
    let mut args: Vec<u64> =
        words.iter().zip(&function.widths).map(|(word, mask)| word & mask).collect();
    let outcome = d.admit(function).and_then(|()| function.run(&mut d, &args));
    let result = outcome.err().unwrap_or(Code::SUCCESS);
    if function.needs != Needs::Unlogged {
        args.append(&mut d.logged_entries);
        if d.config.trace {
            eprintln!("stand-in driver: {}{args:x?} = {}", function.name, result.0);
        }
        log(&mut d.log, Call { name: function.name, args, result });
        let news = queue::take_waits();
        if news != order::News::Nothing {
            let (thread, for_kernel) = (std::thread::current().id(), news == order::News::Kernel);
            log(&mut d.waits, Wait { call: function.name, thread, for_kernel });
        }
        if !queue::in_host_function() {
            queue::wander(&mut d);
        }
    }
    result
}

fn log<T>(entries: &mut VecDeque<T>, entry: T) {
    if entries.len() == LOG_LIMIT {
        entries.pop_front();
    }
    entries.push_back(entry);
}

impl State {
    fn admit(&mut self, function: &Function) -> Outcome {
        let Function { name, since, needs, .. } = *function;
        if needs == Needs::Unlogged {
            return Ok(());
        }
        if queue::in_host_function() {
            return self.refuse(Code::NOT_PERMITTED, format!("{name} in a host function"));
        }
        if self.config.version < since {
            let why = format!("{name} does not exist in driver version {}", self.config.version);
            return self.refuse(Code::NOT_SUPPORTED, why);
        }
        if let Some(code) = self.config.failure.as_mut().and_then(|failure| failure.strikes(name)) {
            return Err(code);
        }
        if needs != Needs::Nothing && !self.initialized {
            return Err(Code::NOT_INITIALIZED);
        }
        if function.disturbs_capture {
            self.require_mode_allows(name)?;
        }
        if needs == Needs::Context {
            let Some(context) = self.contexts.get(&context::current()) else {
                return self.refuse(Code::INVALID_CONTEXT, format!("{name} with no live context"));
            };
            return context.health();
        }
        Ok(())
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn new_handle(&mut self) -> u64 {
        (1 << 20) + self.tick() * 16
    }

    fn violation(&mut self, what: impl Display) {
        eprintln!("stand-in driver: violation: {what}");
        self.violations.push(what.to_string());
    }

    /// Fails a call that a correct program would not have made.
    fn refuse<T>(&mut self, code: Code, what: impl Display) -> Outcome<T> {
        self.violation(what);
        Err(code)
    }

    fn require(&mut self, holds: bool, otherwise: impl Display) -> Outcome {
        if holds { Ok(()) } else { self.refuse(Code::INVALID_VALUE, otherwise) }
    }

    pub fn leaks(&self) -> Vec<String> {
        let streams = self.streams.iter().filter(|(_, stream)| stream.is_owned());
        let contexts = self.contexts.iter().filter(|(_, context)| !context.primary);
        let pools = self.pools.iter().filter(|(_, pool)| pool.created);
        (self.memory.leaks())
            .chain(self.graphs.leaks())
            .chain(pools.map(|(handle, _)| format!("leaked pool {handle:#x}")))
            .chain(self.textures.keys().map(|object| format!("leaked texture {object}")))
            .chain(streams.map(|(handle, _)| format!("leaked stream {handle:#x}")))
            .chain(self.events.keys().map(|handle| format!("leaked event {handle:#x}")))
            .chain(contexts.map(|(handle, _)| format!("leaked context {handle:#x}")))
            .collect()
    }
}

fn supported(present: bool) -> Outcome {
    present.then_some(()).ok_or(Code::NOT_SUPPORTED)
}

/// `um_standin_set(settings)`
fn set(d: &mut Driver, settings: abi::In<u8>) -> Outcome {
    let applied = d.config.apply(&settings.text()?);
    applied.or_else(|why| d.refuse(Code::INVALID_VALUE, why))
}

/// `um_standin_problems(with_leaks, out, capacity)`: a line for each violation and leak.
fn problems(d: &mut Driver, with_leaks: u32, out: abi::Out<u8>, capacity: u64) -> Outcome {
    let mut lines = std::mem::take(&mut d.violations);
    lines.extend(if with_leaks == 0 { Vec::new() } else { d.leaks() });
    out.put_text(&lines.join("\n"), capacity)
}

/// `um_standin_device_memory(device, current, peak)`
fn device_memory(d: &mut Driver, device: i32, now: abi::Out<u64>, peak: abi::Out<u64>) -> Outcome {
    let usage = d.memory.device_use[d.device(device)?];
    now.put(usage.current)?;
    peak.put(usage.peak)
}

/// `um_standin_count(function, count)`: the logged calls of a function, or of all for `""`.
fn count(d: &mut Driver, function: abi::In<u8>, count: abi::Out<u64>) -> Outcome {
    let function = function.text()?;
    let wanted = |call: &&Call| {
        function.is_empty() || table::unversioned(call.name) == table::unversioned(&function)
    };
    count.put(d.log.iter().filter(wanted).count() as u64)
}

/// `um_standin_waits(all, for_kernels)`
fn waits(d: &mut Driver, all: abi::Out<usize>, for_kernels: abi::Out<usize>) -> Outcome {
    let own = || d.waits.iter().filter(|wait| wait.thread == std::thread::current().id());
    all.put(own().count())?;
    for_kernels.put(own().filter(|wait| wait.for_kernel).count())
}

/// `um_standin_lose_contexts(code)`
fn lose_contexts(d: &mut Driver, code: u32) -> Outcome {
    d.contexts.values_mut().for_each(|context| context.lost = Some(Code(code)));
    Ok(())
}
