//! One suite for every back end. A test is named `target::topic::case`; see `docs/testing.md`.

mod cases;
mod harness;
mod torture;

use libtest_mimic::{Arguments, Trial};

use self::harness::{Rig, TARGETS, on_real_card, watchdog};

fn main() -> std::process::ExitCode {
    let mut arguments = Arguments::from_args();
    if on_real_card() {
        // One test's wait for the whole device would hide another's missing fence.
        arguments.test_threads = Some(1);
    }
    let mut trials = Vec::new();
    for case in cases::all() {
        for target in TARGETS.iter().filter(|target| target.suits(case.needs)) {
            let topic = case.module.rsplit("::").next().unwrap_or_default();
            let name = format!("{}::{topic}::{}", target.name, case.name);
            let trial = Trial::test(name.clone(), move || {
                let rig = Rig::new(target, name);
                watchdog(&rig, || (case.run)(&rig).map(|()| rig.assert_clean()))
                    .map_err(|failure| failure.0.into())
            });
            trials.push(trial.with_ignored_flag(!target.can_run(case.needs)));
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
