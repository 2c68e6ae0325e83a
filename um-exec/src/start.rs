//! Becoming the program, with an environment that puts the library in front of the driver.

use std::env::var_os;
use std::ffi::{CStr, OsStr, OsString, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use um::{Error, ErrorKind, Result};

use crate::folder::{self, LIBRARY, PYTHON};
use crate::settings::{Settings, VARIABLE};

/// CUDA 12.4, the first that tells the sizes of a kernel's arguments.
const OLDEST_VERSION: c_int = 12040;

/// The variables by which users choose PyTorch's allocator.
const TORCH_VARIABLES: [&str; 3] =
    ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"];
/// JAX's `platform` allocator maps its memory itself, which cannot be paged.
const JAX_SETTINGS: [(&str, &str); 2] =
    [("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"), ("XLA_PYTHON_CLIENT_PREALLOCATE", "false")];

/// Why the command is still itself.
pub enum NotStarted {
    /// Paging could not be set up.
    Setup(Error),
    /// The system would not run the program.
    Program(io::Error),
}

/// Replaces this process by the program. `library` is the content of the file that `um-shim` builds.
pub fn start(settings: Settings, library: &[u8], mut program: Command) -> NotStarted {
    let settings = Settings { first_process: std::process::id(), ..settings };
    match prepare(&settings, library, &mut program) {
        Ok(()) => NotStarted::Program(program.exec()),
        Err(error) => NotStarted::Setup(error),
    }
}

fn prepare(settings: &Settings, library: &[u8], program: &mut Command) -> Result<()> {
    if let Some(name) = &settings.policy {
        um::policy::by_name(name)?;
    }
    if settings.managed && um_core::host::forbids_managed_memory() {
        return Err(Error::invalid("UM_NO_MANAGED is set, which forbids --backend cuda-managed"));
    }
    let driver = find_driver()?;
    settings.clear_outputs()?;
    let Some(driver) = driver else {
        eprintln!("um exec: there is no NVIDIA driver, so nothing is paged");
        return Ok(());
    };
    let folder = folder::unpack(library, &driver)?;
    // The path finds it under either name. Preloading holds where a program sets a path of its own.
    program
        .env("LD_LIBRARY_PATH", joined([Some(folder.clone().into()), var_os("LD_LIBRARY_PATH")]));
    program.env("LD_PRELOAD", joined([var_os("LD_PRELOAD"), Some(folder.join(LIBRARY).into())]));
    program.env(VARIABLE, serde_json::to_string(settings).expect("the settings are plain data"));
    // One manager cannot be recorded twice, and no other one is meant.
    program.env_remove("UM_RECORD");

    // A framework's pool would hide its tensors and their frees.
    let is_set = |name: &str| var_os(name).is_some_and(|value| !value.is_empty());
    if !TORCH_VARIABLES.into_iter().any(is_set) {
        program.env(TORCH_VARIABLES[0], "backend:cudaMallocAsync");
        program.env("PYTHONPATH", joined([var_os("PYTHONPATH"), Some(folder.join(PYTHON).into())]));
    }
    program.envs(JAX_SETTINGS.into_iter().filter(|(name, _)| !is_set(name)));
    Ok(())
}

fn joined(lists: [Option<OsString>; 2]) -> OsString {
    let lists: Vec<_> = lists.into_iter().flatten().filter(|list| !list.is_empty()).collect();
    lists.join(OsStr::new(":"))
}

/// The driver's file, if there is one. It is loaded, but not started.
fn find_driver() -> Result<Option<PathBuf>> {
    // Our own library lacks this call, so under another `um exec` it still leads to the driver.
    // SAFETY: the names are C strings, and the handle is never closed.
    let function = unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        if driver.is_null() { driver } else { libc::dlsym(driver, c"cuDriverGetVersion".as_ptr()) }
    };
    if function.is_null() {
        return Ok(None);
    }
    let mut version = 0;
    // SAFETY: that is the function's type, and the pointers are to locals. The file's name is a C
    // string that lasts while the driver is loaded.
    let path = unsafe {
        std::mem::transmute::<*mut libc::c_void, extern "C" fn(&mut c_int) -> u32>(function)(
            &mut version,
        );
        let mut found: libc::Dl_info = std::mem::zeroed();
        let known = libc::dladdr(function, &mut found) != 0;
        known.then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes())))
    };
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        let message = format!(
            "the NVIDIA driver supports CUDA {major}.{minor}, and um exec needs 12.4 (driver 550) or later"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let path = path.ok_or(io::ErrorKind::NotFound.into()).and_then(Path::canonicalize);
    let unknown = |cause| Error::with_source(ErrorKind::Io, "cannot find the driver's file", cause);
    path.map(Some).map_err(unknown)
}
