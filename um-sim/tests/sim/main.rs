//! The simulator under a real manager. Tests that need protection keys are skipped without them.

mod child;
mod crashes;
mod faults;
mod process;
mod races;
mod reentry;
mod rig;
mod streams;
mod stress;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use rig::Mode;

/// A test and its name.
type Case<F> = (&'static str, F);

macro_rules! cases {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test)),*] };
}
use cases;

/// Fails a test that hangs, which is how many of these would fail.
fn watched(test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = channel::<()>();
    let thread = std::thread::spawn(move || (test(), drop(alive)));
    let limit = Duration::from_secs(60 * stress::rounds());
    assert_ne!(ended.recv_timeout(limit), Err(RecvTimeoutError::Timeout), "the test hangs");
    if let Err(panic) = thread.join() {
        std::panic::resume_unwind(panic);
    }
}

fn trial(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        watched(test);
        Ok(())
    })
}

fn main() {
    child::run_if_asked(&[crashes::CHILDREN, process::CHILDREN].concat());
    let mut trials = Vec::new();
    for &(name, test) in [streams::TESTS, reentry::TESTS, crashes::TESTS].concat().iter() {
        trials.push(trial(name.into(), test));
    }
    for mode in Mode::ALL {
        let skipped = !mode.is_available();
        let mut add = |name: &str, test: Box<dyn FnOnce() + Send>| {
            trials.push(trial(format!("{mode:?}::{name}"), test).with_ignored_flag(skipped));
        };
        let keyed = if mode == Mode::Keys { faults::KEY_TESTS } else { &[] };
        for &(name, test) in [faults::TESTS, races::TESTS, stress::TESTS, keyed].concat().iter() {
            add(name, Box::new(move || test(mode)));
        }
        for &(name, _) in process::CHILDREN {
            add(name, Box::new(move || child::run(name, mode).assert_success()));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
