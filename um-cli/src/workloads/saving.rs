//! `--output`: results as NumPy's files.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use um::{Dataset, Element, Error, ErrorKind, Result};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::harness::flags::refuse_overwriting;

/// One array of a result.
pub struct Array<'a> {
    pub name: &'static str,
    pub element: Element,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl Array<'_> {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&Dataset::npy_header(self.element, self.shape).map_err(io::Error::other)?)?;
        out.write_all(self.bytes)
    }
}

/// A file that takes its name only once it is whole.
pub struct Output {
    path: PathBuf,
    file: NamedTempFile,
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

impl Output {
    /// Fails now, before the run, unless `path` has one of `formats` and can be written.
    pub fn reserve(path: &Path, formats: &[&str], inputs: &[&Dataset]) -> Result<Self> {
        let shown = path.display();
        if !formats.iter().any(|format| has_extension(path, format)) || path.is_dir() {
            let formats = formats.join(" or .");
            return Err(Error::invalid(format!(
                "--output {shown} must be a file that ends in .{formats}"
            )));
        }
        for (input, _) in inputs.iter().flat_map(|input| input.shards()) {
            refuse_overwriting("--output", path, input)?;
        }
        let file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().unwrap_or(path))
            .map_err(|cause| Error::invalid(format!("cannot write {shown}: {}", cause.kind())))?;
        Ok(Self { path: path.to_owned(), file })
    }

    /// A `.npy` file gets the first array alone.
    pub fn save(self, arrays: &[Array]) -> Result<()> {
        let Self { path, mut file } = self;
        let write = || -> io::Result<()> {
            if has_extension(&path, "npy") {
                arrays[0].write(&mut file)?;
            } else {
                let mut archive = ZipWriter::new(&mut file);
                let stored =
                    SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
                for array in arrays {
                    archive.start_file(format!("{}.npy", array.name), stored.large_file(true))?;
                    array.write(&mut archive)?;
                }
                archive.finish()?;
            }
            Ok(file.persist(&path).map(drop)?)
        };
        write().map_err(|cause| {
            Error::with_source(ErrorKind::Io, format!("cannot write {}", path.display()), cause)
        })
    }
}
