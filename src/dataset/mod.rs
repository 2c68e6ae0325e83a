//! Two-dimensional tables in files: where their rows are, and what they hold.
//!
//! Opening reads the header alone. Every [`Dataset`] has at least one row and one column, and its
//! rows lay inside the file when it was opened.

mod element;
mod npy;
mod safetensors;
#[cfg(test)]
mod tests;
mod vecs;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

pub use element::Element;
use um_core::backend::FileRange;

use crate::{Error, ErrorKind, ManagedBuffer, Manager, Result};

/// A table in a `.npy`, `.fvecs`, `.bvecs`, `.fbin` or `.safetensors` file.
///
/// Row `i` starts `i * row_bytes()` bytes after [`offset`](Self::offset). It has
/// [`prefix_bytes`](Self::prefix_bytes) bytes that are not data, and then its elements.
///
/// ```no_run
/// let table = um::Dataset::open("model.safetensors", Some("embeddings.word_embeddings.weight"))?;
/// let first_row = table.read_rows(0..1)?;
/// assert_eq!(first_row.len(), table.columns());
/// # Ok::<(), um::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dataset {
    path: PathBuf,
    layout: Layout,
}

/// What a header says. It is checked against the file afterwards.
#[derive(Clone, Copy, Debug)]
struct Layout {
    element: Element,
    rows: u64,
    columns: u64,
    prefix: u64,
    offset: u64,
}

impl Dataset {
    /// Reads the header of a file, whose extension gives its format.
    ///
    /// `tensor` chooses among the tensors of a `.safetensors` file. It can be left out if only one
    /// of them is two-dimensional.
    pub fn open(path: impl AsRef<Path>, tensor: Option<&str>) -> Result<Self> {
        let path = path.as_ref();
        let range = FileRange::open(path, 0, 0)?;
        let file: &File = range.file();
        let bytes = file.metadata().map_err(|cause| about(path, unreadable(cause)))?.len();
        Self::from_header(path, file, bytes, tensor)
    }

    /// Like [`open`](Self::open), for a file of `file_bytes` whose start is `header`. For fuzzers.
    #[doc(hidden)]
    pub fn from_header(
        path: &Path,
        mut header: impl Read,
        file_bytes: u64,
        tensor: Option<&str>,
    ) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let layout = parse(&extension, &mut header, file_bytes, tensor)
            .and_then(|layout| layout.within(file_bytes))
            .map_err(|error| about(path, error))?;
        Ok(Self { path: path.to_owned(), layout })
    }

    /// Every tensor of a `.safetensors` file, of any type and shape. For the Python package.
    #[doc(hidden)]
    pub fn safetensors(path: &Path) -> Result<Vec<safetensors::Listed>> {
        let range = FileRange::open(path, 0, 0)?;
        let mut file: &File = range.file();
        let bytes = file.metadata().map_err(|cause| about(path, unreadable(cause)))?.len();
        safetensors::tensors(&mut file, bytes).map_err(|error| about(path, error))
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The type of the elements.
    pub fn element(&self) -> Element {
        self.layout.element
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.layout.rows as usize
    }

    /// The number of elements in a row.
    pub fn columns(&self) -> usize {
        self.layout.columns as usize
    }

    /// The bytes before a row's elements: 4 in `.fvecs` and `.bvecs`, where they hold the number of
    /// columns, and otherwise 0. Code that reads the rows by itself should check that number.
    pub fn prefix_bytes(&self) -> usize {
        self.layout.prefix as usize
    }

    /// The distance from one row to the next, prefix included.
    pub fn row_bytes(&self) -> usize {
        self.prefix_bytes() + self.columns() * self.element().bytes()
    }

    /// Where in the file the first row starts.
    pub fn offset(&self) -> u64 {
        self.layout.offset
    }

    /// The size of all the rows.
    pub fn bytes(&self) -> u64 {
        self.layout.rows * self.row_bytes() as u64
    }

    /// Makes a read-only buffer of the rows' bytes, which is paged from the file as it is.
    /// `buffer.chunks(dataset.row_bytes(), &stream)` then leases whole rows.
    pub fn map(&self, manager: &Manager) -> Result<ManagedBuffer<u8>> {
        manager.map_file(&self.path, self.offset(), self.bytes() as usize)
    }

    /// Reads some rows into host memory, one after the other, and checks their prefixes.
    pub fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f64>> {
        if rows.start > rows.end || rows.end > self.rows() {
            let message = format!("rows {rows:?} are not among its {} rows", self.rows());
            return Err(about(&self.path, Error::new(ErrorKind::OutOfBounds, message)));
        }
        let (stride, columns) = (self.row_bytes(), self.columns());
        let file = FileRange::open(&self.path, self.offset(), self.bytes())?;
        let mut values = Vec::new();
        values.try_reserve_exact(rows.len() * columns).map_err(|cause| {
            let message = format!("cannot hold {} rows of {columns} values", rows.len());
            about(&self.path, Error::with_source(ErrorKind::OutOfHostMemory, message, cause))
        })?;

        let batch = ((1 << 20) / stride).max(1);
        let mut bytes = Vec::new();
        for first in rows.clone().step_by(batch) {
            bytes.resize(batch.min(rows.end - first) * stride, 0);
            file.read((first * stride) as u64, &mut bytes)?;
            for (row, number) in bytes.chunks_exact(stride).zip(first..) {
                let (prefix, elements) = row.split_at(self.prefix_bytes());
                vecs::check_prefix(prefix, number, columns).map_err(|e| about(&self.path, e))?;
                let start = values.len();
                values.resize(start + columns, 0.0);
                self.element().widen(elements, &mut values[start..]);
            }
        }
        Ok(values)
    }
}

fn parse(
    extension: &str,
    header: &mut dyn Read,
    file_bytes: u64,
    tensor: Option<&str>,
) -> Result<Layout> {
    match (extension, tensor) {
        _ if file_bytes == 0 => Err(Error::invalid("the file is empty")),
        ("safetensors", _) => safetensors::parse(header, file_bytes, tensor),
        ("npy" | "fvecs" | "bvecs" | "fbin", Some(name)) => Err(Error::invalid(format!(
            "only .safetensors files have named tensors; leave out the name {name:?}"
        ))),
        ("npy", _) => npy::parse(header),
        ("fvecs", _) => vecs::parse_vecs(header, file_bytes, Element::F32),
        ("bvecs", _) => vecs::parse_vecs(header, file_bytes, Element::U8),
        ("fbin", _) => vecs::parse_fbin(header, file_bytes),
        _ => Err(Error::invalid(
            "unknown format; the name must end in .npy, .fvecs, .bvecs, .fbin or .safetensors",
        )),
    }
}

impl Layout {
    /// A table with no prefixes.
    fn dense(element: Element, shape: &[u64], offset: u64) -> Result<Self> {
        match *shape {
            [rows, columns] => Ok(Self { element, rows, columns, prefix: 0, offset }),
            _ => Err(Error::invalid(format!(
                "the shape {shape:?} is not two-dimensional; reshape it to (rows, columns)"
            ))),
        }
    }

    fn end(&self) -> Option<u64> {
        let row =
            self.columns.checked_mul(self.element.bytes() as u64)?.checked_add(self.prefix)?;
        row.checked_mul(self.rows)?.checked_add(self.offset)
    }

    fn within(self, file_bytes: u64) -> Result<Self> {
        let Self { rows, columns, element, .. } = self;
        let table = format!("{rows} rows of {columns} {element} values");
        Err(Error::invalid(match self.end() {
            _ if rows == 0 || columns == 0 => format!("the table is empty: it has {table}"),
            None => format!("the size of {table} overflows 64 bits; the header is damaged"),
            Some(end) if end > file_bytes => {
                format!("the file is truncated: {table} need {end} bytes, and it has {file_bytes}")
            }
            Some(_) => return Ok(self),
        }))
    }
}

/// Reads the next bytes of a header. Memory grows with what is there, not with what is asked for.
fn take(header: &mut dyn Read, bytes: u64) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    if header.take(bytes).read_to_end(&mut out).map_err(unreadable)? as u64 != bytes {
        return Err(Error::invalid("the file is truncated: it ends inside its header"));
    }
    Ok(out)
}

/// Reads a little-endian number of up to 8 bytes.
fn take_number(header: &mut dyn Read, bytes: u64) -> Result<u64> {
    Ok(take(header, bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn unreadable(cause: io::Error) -> Error {
    Error::with_source(ErrorKind::Io, "cannot read the file", cause)
}

fn about(path: &Path, error: Error) -> Error {
    Error::with_source(error.kind(), path.display(), error)
}
