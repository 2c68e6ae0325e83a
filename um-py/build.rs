//! See `waiting::__wrap_PyEval_RestoreThread`.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-cdylib-link-arg=-Wl,--wrap=PyEval_RestoreThread");
}
