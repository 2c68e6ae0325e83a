//! `um run` and `um bench` on the simulator, as a user runs them, against plain references.

mod bad_input;
mod bench;
mod generated;
mod irregular;
mod reference;
mod spill;
mod tables;

use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A folder of files, and the command run in it.
struct Place(TempDir);

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), bytes).unwrap();
    }

    /// Words are split at spaces, and `~` stands for a space inside one.
    fn um(&self, line: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_um"));
        command.args(line.split(' ').map(|word| word.replace('~', " ")));
        if !line.contains("--backend") && !line.starts_with("replay") {
            command.args(["--backend", "sim"]);
        }
        command.current_dir(self.0.path()).env("CUDA_VISIBLE_DEVICES", "").output().unwrap()
    }

    fn json(&self, line: &str) -> Value {
        let output = self.um(&format!("{line} --json"));
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Runs a workload, and checks that it kept to its budget.
    fn run(&self, line: &str) -> Value {
        let report = self.json(&format!("run {line}"));
        let peak = number(&report["stats"]["peak_resident_bytes"]);
        assert!(peak > 0 && peak <= number(&report["budget_bytes"]), "{line}: {report}");
        report
    }

    #[track_caller]
    fn refuses(&self, line: &str, causes: &[&str]) {
        let output = self.um(line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{line}: {message}");
        assert!(output.stdout.is_empty(), "{line}");
        for cause in causes {
            assert!(message.contains(cause), "{line}: no {cause:?} in: {message}");
        }
    }
}

/// The least budget of the simulator, in its smallest pages.
const TIGHT: &str = "--budget 64KiB --page-size 4KiB";

#[track_caller]
fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}
