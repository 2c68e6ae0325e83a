//! The folder that holds the library while programs run.
//!
//! The command becomes the program, so nothing is left to clean up after it. The folder is named
//! by its content instead, and later runs use it again.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use um::{Error, ErrorKind, Result};

use crate::DRIVER_LINK;

pub(crate) const LIBRARY: &str = "libcuda.so.1";
/// The folder within it for Python's module path.
pub(crate) const PYTHON: &str = "python";

/// A package that PyTorch finds by its entry point.
const PYTHON_FILES: [(&str, &str); 3] = [
    ("_um_exec.py", include_str!("../python/_um_exec.py")),
    ("um_exec-0.dist-info/METADATA", "Metadata-Version: 2.1\nName: um-exec\nVersion: 0\n"),
    ("um_exec-0.dist-info/entry_points.txt", "[torch.backends]\num_exec = _um_exec:prepare\n"),
];

/// Gives a folder with the library in it, in front of this driver.
pub(crate) fn unpack(library: &[u8], driver: &Path) -> Result<PathBuf> {
    let parent = std::env::temp_dir().join(format!("um-exec-{}", geteuid()));
    unpack_under(&parent, library, driver).map_err(|cause| {
        let message = format!("cannot keep um's library in {} (set TMPDIR)", parent.display());
        Error::with_source(ErrorKind::Io, message, cause)
    })
}

fn unpack_under(parent: &Path, library: &[u8], driver: &Path) -> io::Result<PathBuf> {
    let parent = std::path::absolute(parent)?;
    if parent.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
        return Err(io::Error::other("the loader takes no path with a space, `:`, `;` or `$`"));
    }
    DirBuilder::new().mode(0o700).recursive(true).create(&parent)?;
    let made = fs::symlink_metadata(&parent)?;
    if !made.is_dir() || made.uid() != geteuid().as_raw() || made.mode() & 0o022 != 0 {
        return Err(io::Error::other("other users could change what is in it"));
    }
    if statvfs(&parent)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("it is mounted with noexec"));
    }

    let mut hasher = DefaultHasher::new();
    (library, driver, PYTHON_FILES).hash(&mut hasher);
    let folder = parent.join(format!("{:016x}", hasher.finish()));
    // File by file, since cleaners of temporary folders remove single files.
    let fresh = tempfile::tempdir_in(&parent)?;
    let place = |name: &Path, make: &dyn Fn(&Path) -> io::Result<()>| {
        let (staged, path) = (fresh.path().join("file"), folder.join(name));
        if path.exists() {
            return Ok(());
        }
        fs::create_dir_all(path.parent().unwrap_or(&folder))?;
        make(&staged).and_then(|()| fs::rename(&staged, path))
    };
    place(OsStr::from_bytes(DRIVER_LINK.to_bytes()).as_ref(), &|path| symlink(driver, path))?;
    place(LIBRARY.as_ref(), &|path| fs::write(path, library))?;
    place("libcuda.so".as_ref(), &|path| symlink(LIBRARY, path))?;
    for (name, text) in PYTHON_FILES {
        place(&Path::new(PYTHON).join(name), &|path| fs::write(path, text))?;
    }
    Ok(folder)
}
