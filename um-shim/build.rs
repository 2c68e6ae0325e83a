//! Links the library as `libcuda.so.1`, with the real driver as its dependency, so that every name
//! which it does not export is found in the driver.

use std::path::PathBuf;

/// `um exec` makes a link of this name to the driver, beside the library.
const DRIVER: &str = "libum-driver.so";

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    let empty = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it")).join(DRIVER);
    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.args(["-shared", "-x", "c", "/dev/null", &format!("-Wl,-soname,{DRIVER}"), "-o"]);
    assert!(compiler.arg(&empty).status().is_ok_and(|status| status.success()), "{compiler:?}");

    for argument in [
        "-Wl,-soname,libcuda.so.1,-rpath,$ORIGIN,-Bsymbolic,-z,nodelete",
        // See `driver::__wrap_dlopen`.
        "-Wl,--wrap=dlopen",
        "-Wl,--no-as-needed",
        &empty.to_string_lossy(),
    ] {
        println!("cargo:rustc-cdylib-link-arg={argument}");
    }
}
