//! Replay, with policies that may be Python objects.
//!
//! A policy's first exception is kept and raised when the replay returns. From then on no Python
//! code is called and no victim is named, so the rest ends quickly.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyTuple};
use um::policy::{Origin, Page, Policy, Setting};
use um::{Error, ErrorKind};
use um_lab::{CostModel, Replay, Trace};

use crate::exception;
use crate::waiting::aside;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Plan {
    path: Option<PathBuf>,
    pages: Vec<u64>,
    /// Each one's name, and its maker unless it is built in.
    policies: Vec<(String, Option<Py<PyAny>>)>,
    capacities: Vec<String>,
    prefetch: Option<String>,
    page_size: Option<u64>,
    depth: Option<usize>,
    seed: Option<u64>,
    warm_up: Option<String>,
    /// How to read the trace, by the command's names.
    flags: Vec<(String, String)>,
    calibration: Option<PathBuf>,
    report: Option<PathBuf>,
    timeline: Option<PathBuf>,
}

type Failure = Arc<OnceLock<PyErr>>;

struct Scripted {
    object: Py<PyAny>,
    failure: Failure,
}

fn attempt<T>(failure: &Failure, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Option<T> {
    if failure.get().is_some() {
        return None;
    }
    Python::attach(|py| call(py).map_err(|error| drop(failure.set(error))).ok())
}

impl Scripted {
    fn tell(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) {
        attempt(&self.failure, |py| self.object.call_method1(py, method, arguments).map(drop));
    }

    /// For optional hooks: an object need not derive from `Policy`, and may keep data under their names.
    fn tell_if_heeded(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) {
        attempt(&self.failure, |py| match self.object.bind(py).getattr_opt(method)? {
            Some(hook) if hook.is_callable() => hook.call1(arguments).map(drop),
            _ => Ok(()),
        });
    }
}

/// The engine's predicate, lent to Python for the length of one call.
struct Lent(*const (dyn Fn(Page) -> bool + 'static), std::thread::ThreadId);

// SAFETY: the pointer is followed only on the thread that lent it.
unsafe impl Send for Lent {}

/// Takes the predicate back, even if the call unwinds: pyo3 turns a `PanicException` into a panic.
struct Loan(Arc<parking_lot::Mutex<Option<Lent>>>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

impl Policy for Scripted {
    fn configure(&mut self, setting: Setting) {
        self.tell("configure", (setting.capacity, setting.depth, setting.seed));
    }

    fn locate(&mut self, page: Page, origin: Origin) {
        self.tell_if_heeded("locate", (page.index(), origin.buffer, origin.offset));
    }

    fn will_write(&mut self, page: Page) {
        self.tell_if_heeded("will_write", (page.index(),));
    }

    fn mark_dirty(&mut self, page: Page, dirty: bool) {
        self.tell_if_heeded("mark_dirty", (page.index(), dirty));
    }

    fn hit(&mut self, page: Page) {
        self.tell("hit", (page.index(),));
    }

    fn miss(&mut self, page: Page) {
        self.tell("miss", (page.index(),));
    }

    fn insert(&mut self, page: Page) {
        self.tell("insert", (page.index(),));
    }

    fn prefetched(&mut self, page: Page) {
        self.tell("prefetched", (page.index(),));
    }

    fn remove(&mut self, page: Page) {
        self.tell("remove", (page.index(),));
    }

    fn forget(&mut self, page: Page) {
        self.tell("forget", (page.index(),));
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        // SAFETY: only the lifetime changes, and the pointer is taken back when `loan` is dropped.
        let pointer = unsafe {
            std::mem::transmute::<&dyn Fn(Page) -> bool, &'static dyn Fn(Page) -> bool>(evictable)
        };
        let lent = Lent(pointer, std::thread::current().id());
        let loan = Loan(Arc::new(parking_lot::Mutex::new(Some(lent))));
        let borrowed = loan.0.clone();
        let ask = move |arguments: &Bound<'_, PyTuple>, _: Option<&Bound<'_, PyDict>>| {
            let (page,) = arguments.extract()?;
            match &*borrowed.lock() {
                Some(Lent(ask, thread)) if *thread == std::thread::current().id() => {
                    // SAFETY: the slot is full, so `victim` is still running on this thread.
                    Ok(unsafe { &**ask }(Page::new(page)))
                }
                _ => Err(PyValueError::new_err("evictable() works only during its victim() call")),
            }
        };
        let answer = attempt(&self.failure, |py| {
            let ask = PyCFunction::new_closure(py, Some(c"evictable"), None, ask)?;
            let answer = self.object.bind(py).call_method1("victim", (ask,))?;
            answer.extract::<Option<u32>>().map_err(|_| {
                let message = format!("victim() must return a page or None, not {answer:?}");
                exception(Error::new(ErrorKind::Policy, message))
            })
        });
        answer.flatten().map(Page::new)
    }
}

fn run(plan: Plan, failure: &Failure, stop: Arc<AtomicBool>) -> um::Result<um_lab::Results> {
    let mut trace = plan.path.map_or_else(|| Ok(Trace::from_pages(plan.pages)), Trace::open)?;
    trace = plan.flags.into_iter().fold(trace, |trace, (name, value)| trace.flag(&name, value));

    let cost = plan.calibration.map_or(Ok(CostModel::h200()), CostModel::from_calibration)?;
    let mut replay = Replay::new().cost_model(cost).stopped_by(stop);
    for (name, make) in plan.policies {
        let failure = failure.clone();
        replay = match make {
            None if name.eq_ignore_ascii_case("all") => {
                um_lab::policy_names().fold(replay, Replay::policy)
            }
            None => replay.policy(&name),
            Some(make) => replay.try_custom_policy(&name, move || {
                let object = attempt(&failure, |py| make.call0(py))
                    .ok_or_else(|| Error::new(ErrorKind::Policy, "the policy raised"))?;
                Ok(Box::new(Scripted { object, failure: failure.clone() }))
            }),
        };
    }
    for capacity in plan.capacities {
        replay = replay.capacity(capacity.parse()?);
    }
    replay = plan.prefetch.as_deref().into_iter().fold(replay, Replay::prefetch);
    replay = plan.page_size.into_iter().fold(replay, Replay::page_size);
    replay = plan.depth.into_iter().fold(replay, Replay::depth);
    replay = plan.seed.into_iter().fold(replay, Replay::seed);
    if let Some(warm_up) = plan.warm_up {
        replay = replay.warm_up(warm_up.parse()?);
    }
    replay = plan.report.into_iter().fold(replay, Replay::report);
    plan.timeline.into_iter().fold(replay, Replay::timeline).run(trace)
}

/// The outcomes as JSON, how the trace was read, and the warnings.
#[pyfunction]
pub(crate) fn replay(py: Python<'_>, plan: Plan) -> PyResult<(String, String, Vec<String>)> {
    let failure = Failure::default();
    let stop = Arc::<AtomicBool>::default();
    let shared = (failure.clone(), stop.clone());
    let results = aside(py, move || run(plan, &shared.0, shared.1), |_| stop.store(true, Relaxed))
        .inspect_err(|signal| _ = failure.set(signal.clone_ref(py)))?;
    if let Some(error) = failure.get() {
        return Err(error.clone_ref(py));
    }
    let results = results.map_err(exception)?;
    let outcomes = serde_json::to_string(&results.outcomes).expect("outcomes are plain data");
    Ok((outcomes, results.reading, results.warnings))
}
