//! Builds the library of `um exec`, which the command carries inside itself: `cargo install` and a
//! wheel's entry point install one file.
//!
//! Cargo cannot depend on a shared library, so a second cargo builds it. `UM_SHIM` names a library
//! that is already built, for packagers and cross-compilers.

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo:rerun-if-env-changed=UM_SHIM");
    let library = match var_os("UM_SHIM").filter(|path| !path.is_empty()) {
        Some(path) => path.into(),
        // Lints need no library.
        None if var_os("CLIPPY_ARGS").is_some() => "/dev/null".into(),
        None => build(),
    };
    println!("cargo:rustc-env=UM_SHIM={}", library.display());
}

fn build() -> PathBuf {
    let given = |name| var(name).expect("cargo sets it");
    let (target, out) = (given("TARGET"), PathBuf::from(given("OUT_DIR")));
    let (profile, folder) =
        if given("PROFILE") == "release" { ("release", "release") } else { ("dev", "debug") };
    let mut cargo = Command::new(given("CARGO"));
    cargo.args(["build", "--manifest-path", "../um-shim/Cargo.toml"]);
    cargo.args(["--profile", profile, "--target", &target]);
    // The outer build holds a lock on its own folders.
    cargo.env("CARGO_TARGET_DIR", &out).env("CARGO_BUILD_BUILD_DIR", &out);
    assert!(cargo.status().is_ok_and(|status| status.success()), "{cargo:?} failed");

    let library = out.join(target).join(folder).join("libum_shim.so");
    // Cargo lists the library's sources beside it, as a rule for `make`.
    let rule = std::fs::read_to_string(library.with_extension("d")).expect("cargo writes it");
    for source in rule.trim().replace("\\ ", "\0").split(' ').skip(1).chain(["../Cargo.lock"]) {
        println!("cargo:rerun-if-changed={}", source.replace('\0', " "));
    }
    library
}
