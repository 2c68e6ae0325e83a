//! Arrays in files, as tables: where their rows are, and what they hold.
//!
//! Opening reads the headers alone. Every [`Dataset`] has at least one row and one column, and its
//! rows lay inside its files when they were opened.

mod element;
mod header;
mod npy;
mod npz;
mod safetensors;
mod shards;
#[cfg(test)]
mod tests;
mod vecs;
mod writable;

use std::fs::File;
use std::io::Cursor;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub use element::Element;
use header::{FORMATS, Layout, about, unreadable};
use um_core::backend::{FileRange, Piece};

use crate::{Error, ErrorKind, ManagedBuffer, Manager, Result};

/// A table in one or more `.npy`, `.npz`, `.safetensors`, `.fvecs`, `.bvecs`, `.fbin`, `.u8bin` or
/// `.i8bin` files.
///
/// Its rows are the first axis of an array of any rank. In the buffer that [`map`](Self::map) gives,
/// row `i` starts at byte `i * row_bytes()`. It has [`prefix_bytes`](Self::prefix_bytes) bytes that
/// are not data, and then its elements.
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
    shape: Vec<usize>,
    /// Those that have rows. They agree in all but how many.
    shards: Vec<Shard>,
    /// The rows of the compressed shards, one after the other, in a file with no name.
    unpacked: Arc<OnceLock<File>>,
}

#[derive(Clone, Debug)]
struct Shard {
    path: PathBuf,
    layout: Layout,
}

fn open_file(path: &Path) -> Result<(FileRange, u64)> {
    let range = FileRange::open(path, 0, 0)?;
    let bytes = range.file().metadata().map_err(|cause| about(path, unreadable(cause)))?.len();
    Ok((range, bytes))
}

impl Dataset {
    /// Reads the header of a file, whose extension gives its format. A folder, or a pattern such as
    /// `parts/train_*.npy`, is one table of its files in natural order: `_9` comes before `_10`.
    /// Empty shards, hidden files and files of other kinds are left out.
    ///
    /// `tensor` chooses among the arrays of a `.safetensors` or `.npz` file. It can be left out if
    /// there is only one, or only one is two-dimensional.
    pub fn open(path: impl AsRef<Path>, tensor: Option<&str>) -> Result<Self> {
        Self::open_shards(&[path], tensor)
    }

    /// Like [`open`](Self::open), for a list of files, folders and patterns. It keeps its order,
    /// unless their names differ only in their numbers: those are put in natural order.
    pub fn open_shards(paths: &[impl AsRef<Path>], tensor: Option<&str>) -> Result<Self> {
        let (files, mut shards) = (shards::find(paths, &FORMATS)?, Vec::new());
        for path in &files {
            let (range, bytes) = open_file(path)?;
            if bytes > 0 || files.len() == 1 {
                let layout = header::parse(path, range.file(), bytes, tensor);
                shards.push(Shard {
                    layout: layout.map_err(|e| about(path, e))?,
                    path: path.clone(),
                });
            }
        }
        Self::join(if let [path] = paths { path.as_ref() } else { &files[0] }, shards)
    }

    fn join(path: &Path, mut shards: Vec<Shard>) -> Result<Self> {
        let described = match shards.as_slice() {
            [only] => format!("it has {}", only.layout.describe()),
            _ => "no shard has a row".into(),
        };
        shards.retain(|shard| shard.layout.rows() > 0);
        if shards.iter().all(|shard| shard.layout.bytes() == 0) {
            return Err(about(path, Error::invalid(format!("the table is empty: {described}"))));
        }
        let first = &shards[0];
        let kind = |Shard { layout, .. }: &Shard| {
            let prefixed = if layout.prefix > 0 { ", each after its length" } else { "" };
            format!("rows of shape {:?} and type {}{prefixed}", layout.row_shape(), layout.element)
        };
        if let Some(other) = shards.iter().find(|shard| kind(shard) != kind(first)) {
            let [other, first] =
                [other, first].map(|s| format!("{} has {}", s.path.display(), kind(s)));
            return Err(Error::invalid(format!("the shards disagree: {other}, and {first}")));
        }
        let bytes = shards.iter().map(|shard| shard.layout.bytes()).fold(0, u64::saturating_add);
        if bytes > isize::MAX as u64 {
            return Err(about(path, Error::invalid("the table's size overflows 63 bits")));
        }
        let mut shape = Vec::from_iter(first.layout.shape.iter().map(|&length| length as usize));
        if shards.len() > 1 {
            shape.splice(..shape.len().min(1), [(bytes / first.layout.row_bytes()) as usize]);
        }
        Ok(Self { path: path.to_owned(), shape, shards, unpacked: Arc::default() })
    }

    /// Like [`open`](Self::open), for a file of `file_bytes` whose start is `header`. For fuzzers.
    #[doc(hidden)]
    pub fn from_header(
        path: &Path,
        header: &[u8],
        file_bytes: u64,
        tensor: Option<&str>,
    ) -> Result<Self> {
        let layout = header::parse(path, Cursor::new(header), file_bytes, tensor);
        let layout = layout.map_err(|error| about(path, error))?;
        Self::join(path, vec![Shard { path: path.to_owned(), layout }])
    }

    /// Every tensor of a `.safetensors` file, of any type and shape. For the Python package.
    #[doc(hidden)]
    pub fn safetensors(path: &Path) -> Result<Vec<safetensors::Listed>> {
        let (range, bytes) = open_file(path)?;
        safetensors::tensors(&mut range.file(), bytes).map_err(|error| about(path, error))
    }

    /// The files that `open_shards` would read, were these its formats. For the Python package.
    #[doc(hidden)]
    pub fn find_shards(paths: &[PathBuf], formats: Option<&[&str]>) -> Result<Vec<PathBuf>> {
        shards::find(paths, formats.unwrap_or(&FORMATS))
    }

    /// The file, folder or pattern that it was opened by; of a list, the first file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that hold its rows, in order, each with the rows that it holds.
    pub fn shards(&self) -> impl Iterator<Item = (&Path, Range<usize>)> {
        self.shards.iter().scan(0, |end, Shard { path, layout }| {
            let start = std::mem::replace(end, *end + layout.rows() as usize);
            Some((path.as_path(), start..*end))
        })
    }

    fn layout(&self) -> &Layout {
        &self.shards[0].layout
    }

    /// The type of the elements.
    pub fn element(&self) -> Element {
        self.layout().element
    }

    /// The length of each axis. An array with no axes counts as one row of one column.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The number of elements in a row: the product of the axes after the first.
    pub fn columns(&self) -> usize {
        self.layout().columns() as usize
    }

    /// The bytes before a row's elements: 4 in `.fvecs` and `.bvecs`, where they hold the number of
    /// columns, and otherwise 0. Code that reads the rows by itself should check that number.
    pub fn prefix_bytes(&self) -> usize {
        self.layout().prefix as usize
    }

    /// The distance from one row to the next, prefix included.
    pub fn row_bytes(&self) -> usize {
        self.layout().row_bytes() as usize
    }

    /// Where in its file the first row starts. In a compressed `.npz` file that means nothing.
    pub fn offset(&self) -> u64 {
        self.layout().offset
    }

    /// The size of all the rows.
    pub fn bytes(&self) -> u64 {
        (self.rows() * self.row_bytes()) as u64
    }

    /// Where the rows lie, for as long as it lives. For the Python package.
    #[doc(hidden)]
    pub fn pieces(&self) -> Result<Vec<Piece>> {
        let mut unpacked_bytes = 0;
        let piece = |Shard { path, layout }: &Shard| {
            let bytes = layout.bytes();
            if layout.compressed.is_none() {
                return Ok(Piece { path: path.clone(), offset: layout.offset, bytes });
            }
            // With the process's number in it, this name serves its children too.
            let path = format!("/proc/{}/fd/{}", std::process::id(), self.unpacked()?.as_raw_fd());
            unpacked_bytes += bytes;
            Ok(Piece { path: path.into(), offset: unpacked_bytes - bytes, bytes })
        };
        self.shards.iter().map(piece).collect()
    }

    fn unpacked(&self) -> Result<&File> {
        if let Some(file) = self.unpacked.get() {
            return Ok(file);
        }
        let out = tempfile::tempfile().map_err(|cause| about(&self.path, npz::no_room(cause)))?;
        for Shard { path, layout } in &self.shards {
            if let Some(index) = layout.compressed {
                let unpacked = npz::unpack(open_file(path)?.0.file(), index, layout, &out);
                unpacked.map_err(|error| about(path, error))?;
            }
        }
        Ok(self.unpacked.get_or_init(|| out))
    }

    /// Makes a read-only buffer of the rows' bytes, which is paged from the files as they are.
    /// `buffer.chunks(dataset.row_bytes(), &stream)` then leases whole rows.
    ///
    /// Compressed `.npz` files are first unpacked to the temporary directory, once.
    pub fn map(&self, manager: &Manager) -> Result<ManagedBuffer<u8>> {
        manager.map_pieces(&self.pieces()?)
    }

    /// Maps files, offsets and lengths as [`map`](Self::map) does. For the Python package.
    #[doc(hidden)]
    pub fn map_pieces(
        manager: &Manager,
        pieces: Vec<(PathBuf, u64, u64)>,
    ) -> Result<ManagedBuffer<u8>> {
        let piece = |(path, offset, bytes)| Piece { path, offset, bytes };
        manager.map_pieces(&Vec::from_iter(pieces.into_iter().map(piece)))
    }

    /// Reads some rows into host memory, one after the other, and checks their prefixes.
    pub fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f64>> {
        if rows.start > rows.end || rows.end > self.rows() {
            let message = format!("rows {rows:?} are not among its {} rows", self.rows());
            return Err(about(&self.path, Error::new(ErrorKind::OutOfBounds, message)));
        } else if let Element::Complex64 | Element::Complex128 = self.element() {
            let message = "its values are complex; save them as pairs of real ones";
            return Err(about(&self.path, Error::invalid(message)));
        }
        let (stride, columns) = (self.row_bytes(), self.columns());
        let mut values = Vec::new();
        values.try_reserve_exact(rows.len() * columns).map_err(|cause| {
            let message = format!("cannot hold {} rows of {columns} values", rows.len());
            about(&self.path, Error::with_source(ErrorKind::OutOfHostMemory, message, cause))
        })?;

        let (batch, mut bytes) = (((1 << 20) / stride).max(1), Vec::new());
        for ((path, held), piece) in self.shards().zip(self.pieces()?) {
            let [start, end] =
                [rows.start, rows.end].map(|row| row.clamp(held.start, held.end) - held.start);
            if start == end {
                continue;
            }
            let file = FileRange::open(&piece.path, piece.offset, piece.bytes)?;
            for first in (start..end).step_by(batch) {
                bytes.resize(batch.min(end - first) * stride, 0);
                file.read((first * stride) as u64, &mut bytes)?;
                for (row, number) in bytes.chunks_exact(stride).zip(first..) {
                    let (prefix, elements) = row.split_at(self.prefix_bytes());
                    vecs::check_prefix(prefix, number, columns).map_err(|e| about(path, e))?;
                    let start = values.len();
                    values.resize(start + columns, 0.0);
                    self.element().widen(elements, &mut values[start..]);
                }
            }
        }
        Ok(values)
    }
}
