//! Waiting without the interpreter's lock, so that Ctrl-C and the interpreter's exit both work.
//!
//! Work that may take seconds runs on a thread of its own, while the caller looks for signals. After
//! an interrupt that work goes on to its end, so no data is left half changed, and the next call
//! waits for it. So does the deletion of an object that must leave a file complete.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pyo3::prelude::*;
use um::ProcessLock;

use crate::{ahead, exception};

const PATIENCE: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(1);

/// The threads of interrupted calls, and the process that each is in.
static ABANDONED: ProcessLock<Vec<(u32, JoinHandle<()>)>> = ProcessLock::new();

/// Runs work that may wait, and lets other Python threads run meanwhile.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> um::Result<T>,
) -> PyResult<T> {
    ahead::interrupt(py);
    detached_in_order(py, work)
}

/// The same for the work of an operation on weights, which leaves those leased [`ahead`] as they are.
pub(crate) fn detached_in_order<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> um::Result<T>,
) -> PyResult<T> {
    await_abandoned(py)?;
    py.detach(work).map_err(exception)
}

/// As [`detached`], and if the work is `long`, Ctrl-C ends the wait for it.
pub(crate) fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    long: bool,
    work: impl Send + FnOnce() -> um::Result<T> + 'static,
) -> PyResult<T> {
    if !long {
        return detached(py, work);
    }
    ahead::interrupt(py);
    await_abandoned(py)?;
    let abandon = |thread| ABANDONED.write().push((std::process::id(), thread));
    aside(py, work, abandon)?.map_err(exception)
}

/// Runs work on a new thread, which `interrupted` gets if a signal's handler raises first.
pub(crate) fn aside<T: Send + 'static>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> T + 'static,
    interrupted: impl FnOnce(JoinHandle<()>),
) -> PyResult<T> {
    let (sender, mut receiver) = channel();
    // Python policies run on it, so its stack is as large as a main thread's.
    let builder = thread::Builder::new().name("um-call".into()).stack_size(8 << 20);
    let thread = builder.spawn(move || drop(sender.send(work())))?;
    loop {
        let waiting = &mut receiver;
        match py.detach(move || waiting.recv_timeout(PATIENCE)) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => {}
            Err(_) => std::panic::resume_unwind(thread.join().expect_err("it sent nothing")),
        }
        if let Err(signal) = py.check_signals() {
            // A result that has just come may have to wait for the device as it is dropped.
            py.detach(|| drop(receiver));
            interrupted(thread);
            return Err(signal);
        }
    }
}

fn await_abandoned(py: Python<'_>) -> PyResult<()> {
    while any_abandoned() {
        py.detach(|| thread::sleep(POLL));
        py.check_signals()?;
    }
    Ok(())
}

/// Whether an interrupted call is still running.
fn any_abandoned() -> bool {
    if ABANDONED.read().is_empty() {
        return false;
    }
    let mut threads = ABANDONED.write();
    // A thread of the parent process cannot even be let go of.
    threads
        .extract_if(.., |(process, _)| *process != std::process::id())
        .for_each(std::mem::forget);
    threads.retain(|(_, thread)| !thread.is_finished());
    !threads.is_empty()
}

/// Part of an object whose last owner completes a file. An interrupted call may be that owner, so
/// dropping this waits for those. It must be dropped without the interpreter's lock.
pub(crate) struct CompletesFile;

impl Drop for CompletesFile {
    fn drop(&mut self) {
        while any_abandoned() {
            thread::sleep(POLL);
        }
    }
}

/// Before 3.14, Python ends a daemon thread that takes its lock back during exit. That unwinds
/// through Rust, and aborts the process. Here the thread stays until the process ends, as in 3.14.
///
/// # Safety
///
/// As for `PyEval_RestoreThread`, whose callers the linker sends here.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __wrap_PyEval_RestoreThread(state: *mut pyo3::ffi::PyThreadState) {
    unsafe extern "C-unwind" {
        fn __real_PyEval_RestoreThread(state: *mut pyo3::ffi::PyThreadState);
    }
    struct Stay;
    impl Drop for Stay {
        fn drop(&mut self) {
            loop {
                thread::sleep(Duration::MAX);
            }
        }
    }
    let stay = Stay;
    // SAFETY: the caller's promise.
    unsafe { __real_PyEval_RestoreThread(state) };
    std::mem::forget(stay);
}
