//! Makes the files `libcuda.so` and `libcuda.so.1`, and loads them.
//!
//! They hold only C stubs, generated from the table of functions, that pass a name and arguments
//! to [`um_standin_call`]. In a Rust test that is the copy of this crate in the test itself, so
//! kernels are plain closures; any other process gets this crate's shared library. Generating the
//! stubs is also what lets a test leave a symbol out.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;
use std::{env, fs};

use parking_lot::Mutex;

use crate::driver::{self, table};

/// cudarc asks for the first name and most other programs for the second. The dynamic loader
/// answers with a loaded library of that soname before it searches any directory.
const NAMES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

const HEADER: &str = include_str!("../include/standin.h");

const PRELUDE: &str = r#"#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef unsigned long long word;
int um_standin_marker = 1;
static void *export(const char *name);
int (*um_standin_entry)(const char *, const word *, void *(*)(const char *));
static int call(const char *name, const word *args) {
    if (!um_standin_entry) {
        void *library = dlopen(LIBRARY, RTLD_NOW);
        if (!library) { fprintf(stderr, "stand-in driver: %s\n", dlerror()); abort(); }
        *(void **)&um_standin_entry = dlsym(library, "um_standin_call");
    }
    return um_standin_entry(name, args, export);
}
"#;

/// The one way into the driver.
///
/// # Safety
///
/// `name` is a C string that names a function of the table, and `args` has a word for each of its
/// parameters. Pointers among them are valid as `cuda.h` requires.
#[unsafe(no_mangle)]
unsafe extern "C" fn um_standin_call(
    name: *const c_char,
    args: *const u64,
    export: extern "C" fn(*const c_char) -> u64,
) -> u32 {
    table::EXPORTS.get_or_init(|| export);
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let function = &table::FUNCTIONS[&*name];
    // SAFETY: the caller's promise.
    driver::call(function, unsafe { std::slice::from_raw_parts(args, function.widths.len()) }).0
}

/// Loads the stand-in into this process. Call it before anything looks for the driver.
pub fn install() {
    install_without(&[]);
}

/// As [`install`], with these symbols missing. Only the first installation of a process counts.
pub fn install_without(missing: &[&str]) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let directory = library_dir_without(missing);
        for name in NAMES {
            let by_path = open(&directory.join(name));
            assert_eq!(by_path, open(Path::new(name)), "another {name} was loaded first");
            // SAFETY: the stubs define this symbol as a pointer to a function of this type.
            unsafe {
                let entry = libc::dlsym(by_path, c"um_standin_entry".as_ptr());
                *entry.cast::<unsafe extern "C" fn(_, _, _) -> _>() = um_standin_call;
            }
        }
    });
}

fn open(path: &Path) -> *mut c_void {
    let name = CString::new(path.as_os_str().as_bytes()).expect("paths hold no zero byte");
    // SAFETY: the stubs run no code when loaded.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "cannot load {}", path.display());
    library
}

/// A directory that gives another process the stand-in when it is first in `LD_LIBRARY_PATH`.
pub fn library_dir() -> PathBuf {
    library_dir_without(&[])
}

/// As [`library_dir`], with these symbols missing.
pub fn library_dir_without(missing: &[&str]) -> PathBuf {
    let source = stubs(&shared_library(), missing);
    build_once(&source, |directory| {
        fs::write(directory.join("stubs.c"), &source).expect("the build directory is writable");
        cc(directory, ["-fPIC", "-c", "stubs.c"]);
        for name in NAMES {
            // As in the real driver, a library in front cannot change what it takes for its own.
            let linking = format!("-Wl,-Bsymbolic,-soname,{name}");
            cc(directory, ["-shared", &linking, "-o", name, "stubs.o", "-ldl"]);
        }
    })
}

/// Compiles the C files of a folder into a program, or with `-shared` among the flags into a
/// library. They can include `standin.h`. The result is kept until the folder changes.
pub fn compile_c(folder: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
    let entries = fs::read_dir(folder).expect("the folder can be read").flatten();
    let mut files: Vec<_> = entries.flat_map(|entry| entry.path().canonicalize()).collect();
    files.sort();
    let contents: Vec<_> = files.iter().map(|file| fs::read(file).ok()).collect();
    let directory = build_once((contents, flags, HEADER), |directory| {
        fs::write(directory.join("standin.h"), HEADER).expect("the build directory is writable");
        let sources = files.iter().filter(|file| file.extension().is_some_and(|end| end == "c"));
        let common = "-std=gnu11 -O2 -Wall -Wextra -Werror -fPIC -I. -o built -ldl -lpthread -lm";
        let flags = common.split(' ').chain(flags.iter().copied()).map(OsStr::new);
        cc(directory, sources.map(|file| file.as_os_str()).chain(flags));
    });
    directory.join("built")
}

fn shared_library() -> PathBuf {
    let program = env::current_exe().expect("the program has a path");
    // Cargo puts it in `deps`: beside a test, below a binary. Doctests run elsewhere.
    let deps = program.ancestors().skip(1).take(2).map(|directory| directory.join("deps"));
    let library = deps.map(|deps| deps.join("libum_standin.so")).find(|path| path.exists());
    library.unwrap_or_else(|| program.with_file_name("libum_standin.so"))
}

/// The directory that `build` makes from these inputs.
fn build_once(inputs: impl Hash, build: impl FnOnce(&Path)) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    let directory = shared_library().with_file_name(format!("standin-{:016x}", hasher.finish()));
    // Tests race to build it, so it appears whole or not at all.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    if !directory.exists() {
        let scratch = directory.with_extension(std::process::id().to_string());
        fs::create_dir_all(&scratch).expect("the build directory is writable");
        build(&scratch);
        if fs::rename(&scratch, &directory).is_err() {
            fs::remove_dir_all(&scratch).expect("the scratch directory can be removed");
        }
    }
    directory
}

fn stubs(library: &Path, missing: &[&str]) -> String {
    for name in missing {
        assert!(table::FUNCTIONS.contains_key(name), "the stand-in has no function {name}");
    }
    let mut source = format!("#define LIBRARY {library:?}\n{PRELUDE}");
    let mut exports = String::new();
    let wanted =
        |name: &str| !missing.contains(&name.trim_end_matches("_ptsz").trim_end_matches("_ptds"));
    for (name, function) in table::FUNCTIONS.iter().filter(|(name, _)| wanted(name)) {
        // Every parameter of these functions travels in one integer register or stack slot.
        let args: Vec<_> = (0..function.widths.len()).map(|n| format!("a{n}")).collect();
        let params: Vec<_> = args.iter().map(|arg| format!("word {arg}")).collect();
        let (params, args) = (params.join(","), args.join(","));
        let body = format!("word args[] = {{{args}}}; return call(\"{name}\", args);");
        writeln!(source, "int {name}({params}) {{ {body} }}").expect("a String grows");
        writeln!(exports, "if (!strcmp(name, \"{name}\")) return {name};").expect("a String grows");
    }
    format!("{source}static void *export(const char *name) {{\n{exports}return 0; }}\n")
}

fn cc(directory: &Path, args: impl IntoIterator<Item = impl AsRef<OsStr>>) {
    let mut command = Command::new("cc");
    let status = command.args(args).current_dir(directory).status();
    assert!(status.is_ok_and(|status| status.success()), "{command:?} failed");
}
