//! What tests use to set the stand-in up and to question it.
//!
//! The driver's state belongs to the process. A [`Session`] has it alone and starts afresh; any
//! number of [`Shared`] holders use the default settings side by side.

use std::thread::ThreadId;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::driver::{self, queue, table};
use crate::{Code, Fault, Launch};

static TURN: RwLock<()> = RwLock::new(());

/// One call of the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// The exported name, with any `_v2`.
    pub name: &'static str,
    /// The arguments. A `CUmemLocation` is its type plus its id shifted left by 32. After those of
    /// a batch call come the address and size of each entry, and for a prefetch its location.
    pub args: Vec<u64>,
    /// What it returned.
    pub result: Code,
}

/// A call that held its thread up for work which the host had not yet seen finish.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The exported name.
    pub call: &'static str,
    /// Who made it.
    pub thread: ThreadId,
    /// Whether a kernel was among that work.
    pub for_kernel: bool,
}

/// Memory in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Bytes now.
    pub current: u64,
    /// The most bytes since the session began.
    pub peak: u64,
}

/// A call to fail. It has no effect but its error.
#[derive(Clone, Debug)]
pub struct Failure {
    function: Option<&'static str>,
    nth: u64,
    code: Code,
    repeats: bool,
    seen: u64,
}

impl Failure {
    /// The next call of any function, once, with [`Code::UNKNOWN`].
    pub fn any() -> Self {
        Self { function: None, nth: 1, code: Code::UNKNOWN, repeats: false, seen: 0 }
    }

    /// The next call of this function, in any of its versions. Panics if there is no such function.
    pub fn of(function: &str) -> Self {
        Self { function: Some(known(function)), ..Self::any() }
    }

    pub(crate) fn named(function: &str) -> Option<Self> {
        table::family(function).map(Self::of)
    }

    /// Fails the `nth` such call from now, counting from 1.
    pub fn nth(self, nth: u64) -> Self {
        Self { nth, ..self }
    }

    /// Fails with this code.
    pub fn code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Fails every later such call too.
    pub fn until_cleared(self) -> Self {
        Self { repeats: true, ..self }
    }

    pub(crate) fn strikes(&mut self, name: &str) -> Option<Code> {
        if self.function.is_some_and(|function| function != table::unversioned(name)) {
            return None;
        }
        self.seen += 1;
        (self.seen == self.nth || self.repeats && self.seen > self.nth).then_some(self.code)
    }
}

fn known(function: &str) -> &'static str {
    table::family(function).unwrap_or_else(|| panic!("the stand-in has no function {function}"))
}

/// Gives `cuModuleGetFunction` a kernel of this name, whose parameters have these sizes in bytes.
/// The body runs once for each launch, not for each thread. Kernels outlive sessions.
pub fn register_kernel(
    name: &str,
    param_bytes: &[usize],
    body: impl Fn(&Launch) -> Result<(), Fault> + Send + Sync + 'static,
) {
    driver::lock().add_kernel(name, param_bytes, Box::new(body));
}

/// Use of the driver with its default settings, beside other tests.
pub struct Shared {
    _turn: RwLockReadGuard<'static, ()>,
}

/// [Installs](crate::install) the stand-in, and waits until no [`Session`] is open.
pub fn shared() -> Shared {
    crate::install();
    Shared { _turn: TURN.read_recursive() }
}

impl Shared {
    /// The violations of every sharer since the last session.
    pub fn violations(&self) -> Vec<String> {
        driver::lock().violations.clone()
    }
}

/// Sole use of the driver. Dropping it panics if a violation has not been taken, so make it before
/// anything that calls the driver.
pub struct Session {
    _turn: RwLockWriteGuard<'static, ()>,
}

/// [Installs](crate::install) the stand-in, waits for other tests, and resets it with `settings`
/// such as `"devices=1,vmm=0"`. Kernels, modules and retained primary contexts are kept.
pub fn session(settings: &str) -> Session {
    crate::install();
    let session = Session { _turn: TURN.write() };
    driver::reset();
    session.set(settings);
    session
}

impl Session {
    /// Changes settings and nothing else. Less `memory` is as if another process had taken it.
    pub fn set(&self, settings: &str) {
        driver::lock().config.apply(settings).unwrap_or_else(|why| panic!("{why}"));
    }

    /// Arms a failure, in place of any other.
    pub fn fail(&self, failure: Failure) {
        driver::lock().config.failure = Some(failure);
    }

    /// Disarms the failure, and says whether it struck.
    pub fn clear_failure(&self) -> bool {
        driver::lock().config.failure.take().is_some_and(|failure| failure.seen >= failure.nth)
    }

    /// Makes every context fail with `code` from now on. Queued work is dropped.
    pub fn lose_contexts(&self, code: Code) {
        driver::lock().contexts.values_mut().for_each(|context| context.lost = Some(code));
    }

    /// The calls so far, oldest first; at most the last 100,000.
    pub fn calls(&self) -> Vec<Call> {
        driver::lock().log.iter().cloned().collect()
    }

    /// Those of [`calls`](Self::calls) that went to any version of `function`.
    pub fn calls_of(&self, function: &str) -> Vec<Call> {
        let function = known(function);
        let wanted = |call: &&Call| table::unversioned(call.name) == function;
        driver::lock().log.iter().filter(wanted).cloned().collect()
    }

    /// The calls that waited, oldest first; at most the last 100,000.
    pub fn host_waits(&self) -> Vec<Wait> {
        driver::lock().waits.iter().cloned().collect()
    }

    /// Empties the logs of calls and of waits.
    pub fn clear_calls(&self) {
        let mut d = driver::lock();
        d.log.clear();
        d.waits.clear();
    }

    /// Removes and returns the violations so far.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut driver::lock().violations)
    }

    /// The memory, addresses, streams, events and created contexts not yet freed.
    pub fn leaks(&self) -> Vec<String> {
        driver::lock().leaks()
    }

    /// Panics if there is a violation or a leak.
    #[track_caller]
    pub fn assert_clean(&self) {
        let problems = [self.take_violations(), self.leaks()].concat();
        assert!(problems.is_empty(), "the stand-in driver reports: {problems:#?}");
    }

    /// The memory of a device, managed memory left out.
    pub fn device_memory(&self, device: usize) -> Usage {
        driver::lock().memory.device_use[device]
    }

    /// The bytes of managed memory that a driver would have on a device, after the work that has run.
    pub fn managed_on_device(&self, device: usize) -> u64 {
        driver::lock().managed_on(device)
    }

    /// Pinned host memory: allocations, registrations and host handles.
    pub fn pinned_memory(&self) -> Usage {
        driver::lock().memory.pinned_use
    }

    /// How many copies, kernels and other operations have not run yet.
    pub fn queued(&self) -> usize {
        driver::lock().streams.values().map(|stream| stream.queue.len()).sum()
    }

    /// Runs all queued work, as time would on a real device.
    pub fn run_queued(&self) {
        queue::finish_all(&mut driver::lock(), None);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let violations = self.take_violations();
        driver::reset();
        if !std::thread::panicking() {
            assert!(violations.is_empty(), "the stand-in driver reports: {violations:#?}");
        }
    }
}
