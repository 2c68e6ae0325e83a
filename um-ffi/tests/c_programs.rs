//! Compiles C programs against the libraries, and runs them on the simulator and the stand-in driver.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const BACKENDS: [&str; 3] = ["sim", "cuda", "cuda-managed"];

fn in_package(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Where cargo puts the libraries of a test's dependencies.
fn libraries() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().into()
}

/// Standard output and standard error of a command that must succeed.
fn succeed(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{out}{err}", output.status);
    (out, err)
}

struct Program(TempDir);

impl Program {
    fn build(source: &str, headers: &str, library: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-o", "program"]).current_dir(&folder);
        cc.arg("-I").arg(in_package(headers)).arg(in_package(source));
        succeed(cc.arg(libraries().join(library)).args(["-ldl", "-lpthread", "-lm"]));
        Self(folder)
    }

    fn of(source: &str) -> Self {
        Self::build(source, "include", "libum.so")
    }

    fn command(&self, backend: &str) -> Command {
        let search = std::env::join_paths([um_standin::library_dir(), libraries()]).unwrap();
        let mut command = Command::new(self.0.path().join("program"));
        command.current_dir(&self.0).env_clear();
        command.env("LD_LIBRARY_PATH", search).env("UM_BACKEND", backend);
        command
    }

    fn passes_everywhere(&self) {
        for backend in BACKENDS {
            succeed(&mut self.command(backend));
        }
    }
}

#[test]
fn the_example_sums_four_times_its_budget_with_either_library() {
    let words: u64 = 4 << 20;
    for library in ["libum.so", "libum.a"] {
        let program = Program::build("../examples/sweep.c", "include", library);
        let (out, _) = succeed(&mut program.command("sim"));
        assert_eq!(out.matches(&format!("sum {},", words * (words - 1) / 2)).count(), 3, "{out}");
        assert!(out.ends_with("peak 4096 KiB\n"), "{out}");
    }
}

#[test]
fn a_program_of_the_first_release_works_with_its_header_and_with_ours() {
    for headers in ["tests/c/v0.1", "include"] {
        Program::build("tests/c/v0.1/program.c", headers, "libum.so").passes_everywhere();
    }
}

#[test]
fn a_program_of_the_second_release_works_with_its_header_and_with_ours() {
    for headers in ["../tests/compat/v0.2", "include"] {
        let program = Program::build("../tests/compat/v0.2/program.c", headers, "libum.so");
        succeed(&mut program.command("sim"));
    }
}

#[test]
fn bad_input_gives_error_numbers_and_loses_nothing() {
    Program::of("tests/c/bad_input.c").passes_everywhere();
}

#[test]
fn the_hooks_serve_any_device_and_stream_until_exit() {
    let program = Program::of("tests/c/hooks.c");
    for backend in BACKENDS {
        let (out, err) = succeed(program.command(backend).env("UM_BUDGET", "512KiB"));
        assert_eq!(out, "freed at exit\n");
        assert!(err.contains("um: cannot allocate 1 bytes on CUDA device -1"), "{err}");
    }
}

#[test]
fn rows_are_leased_and_gathered_by_index() {
    Program::of("tests/c/rows.c").passes_everywhere();
}

#[test]
fn pages_spill_and_files_are_written() {
    let program = Program::of("tests/c/disk.c");
    for backend in ["sim", "cuda"] {
        succeed(&mut program.command(backend));
    }
}

#[test]
fn the_hooks_use_the_simulator_only_by_name() {
    succeed(Program::of("tests/c/no_gpu.c").command("auto").env("UM_STANDIN", "devices=0"));
}

#[test]
fn the_header_is_strict_c99_and_cpp() {
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        let mut cc = Command::new("cc");
        cc.args(language).args(["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror"]);
        succeed(cc.arg(in_package("include/um.h")));
    }
}

#[test]
fn a_profiler_sees_every_nvtx_range_open_and_close() {
    let program = Program::of("tests/c/v0.1/program.c");
    let tool = program.0.path().join("tool.so");
    let mut cc = Command::new("cc");
    succeed(cc.args(["-shared", "-fPIC", "-o"]).arg(&tool).arg(in_package("tests/c/nvtx.c")));
    let (log, _) = succeed(program.command("cuda").env("NVTX_INJECTION64_PATH", tool));
    let count = |line: &str| log.lines().filter(|logged| *logged == line).count();
    assert_eq!(count("stray"), 0);
    for name in ["um map", "um zero", "um copy to host", "um copy to device 0"] {
        let opened = count(&format!("open {name}"));
        assert!(opened > 0 && count(&format!("close {name}")) == opened, "{name}:\n{log}");
    }
}
