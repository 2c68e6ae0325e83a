//! Runs a test's body in a process of its own.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use crate::Case;
use crate::rig::Mode;

const VARIABLE: &str = "UM_SIM_TEST_CHILD";

/// In a child, runs the body that the parent named, and exits.
pub fn run_if_asked(bodies: &[Case<fn(Mode)>]) {
    let Ok(asked) = std::env::var(VARIABLE) else { return };
    // SAFETY: neither call keeps a pointer. A hang ends in SIGALRM, and a crash leaves no core file.
    unsafe {
        libc::alarm(55);
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    }
    for mode in Mode::ALL {
        for (name, body) in bodies {
            if asked == format!("{mode:?} {name}") {
                body(mode);
                std::process::exit(0);
            }
        }
    }
    panic!("no child is called {asked}");
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub errors: String,
}

pub fn run(name: &str, mode: Mode) -> Outcome {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.env(VARIABLE, format!("{mode:?} {name}")).output().unwrap();
    Outcome { status: output.status, errors: String::from_utf8_lossy(&output.stderr).into() }
}

impl Outcome {
    pub fn assert_success(&self) {
        assert!(self.status.success(), "{}\n{}", self.status, self.errors);
    }

    /// The child died of `signal`, and said `message`; or nothing, if that is empty.
    pub fn assert_killed(&self, signal: i32, message: &str) {
        assert_eq!(self.status.signal(), Some(signal), "{self:?}");
        assert!(self.errors.contains(message), "{self:?}");
        assert_eq!(self.errors.is_empty(), message.is_empty(), "{self:?}");
    }
}
