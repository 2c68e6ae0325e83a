//! What only a fresh process shows: a driver that cannot be used, peak memory, limits, exit and fork.

use std::path::Path;
use std::process::Command;

use um::{Backend, Builder, ErrorKind};

mod exits;
mod limits;

const CHILD: &str = "UM_TEST_CHILD";

/// Runs the calling test again in a new process that finds its driver in `libraries`, and gives it
/// `case`.
fn in_child(libraries: &Path, settings: &str, case: &str) {
    pass(again(case).env("LD_LIBRARY_PATH", libraries).env("UM_STANDIN", settings));
}

fn again(case: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD, case);
    command
}

fn pass(command: &mut Command) {
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{command:?}: {report}");
}

#[test]
fn a_missing_library_an_old_driver_and_a_missing_symbol_each_give_an_error() {
    if let Ok(cause) = std::env::var(CHILD) {
        let error = Builder::new().backend(Backend::Cuda).build().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains(&cause),
            "{error:?}"
        );
        let (manager, why) = Builder::new().backend(Backend::Auto).build_explained().unwrap();
        assert_eq!((manager.backend(), why.unwrap().to_string()), ("sim", error.to_string()));
        return;
    }
    // The loader stops at a file that is no library, so these hide any real driver.
    let unloadable = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(unloadable.path().join(name), "").unwrap();
    }
    in_child(unloadable.path(), "", "no NVIDIA driver");
    in_child(&um_standin::library_dir(), "version=11080", "CUDA 11.8");
    in_child(&um_standin::library_dir(), "devices=0", "cannot start");
    in_child(&um_standin::library_dir(), "vmm=0", "cuda-managed");
    in_child(&um_standin::library_dir_without(&["cuMemMap"]), "", "lacks cuMemMap");
}

/// A size in `/proc/self/status`.
fn status_bytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[test]
fn a_file_is_swept_within_the_pinned_limit_and_with_no_copy_in_memory() {
    const MIB: u64 = 1 << 20;
    let Ok(backend) = std::env::var(CHILD) else {
        return ["sim", "cuda"]
            .into_iter()
            .for_each(|name| in_child(&um_standin::library_dir(), "", name));
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(128 * MIB).unwrap();
    let builder = Builder::new().backend(backend.parse().unwrap()).page_size(MIB / 4);
    let manager = builder.budget(4 * MIB).pinned_limit(4 * MIB).build().unwrap();
    let (stream, before) = (manager.stream().unwrap(), status_bytes("VmHWM:"));

    let weights = manager.map_file::<u8>(file.path(), 0, 128 << 20).unwrap();
    weights.chunks(1, &stream).unwrap().for_each(|lease| drop(lease.unwrap()));
    manager.synchronize().unwrap();
    let (stats, grown) = (manager.stats(), status_bytes("VmHWM:") - before);
    assert!(stats.bytes_to_device >= 128 * MIB && stats.pinned_bytes <= 4 * MIB, "{stats:?}");
    assert!(grown < 32 * MIB, "the process grew by {grown} bytes");
}
