//! What a file's header says, and the choice of a reader by the file's name.

use std::io::{self, Read, Seek};
use std::path::Path;

use super::{Element, npy, npz, safetensors, vecs};
use crate::{Error, ErrorKind, Result};

/// The extensions of the formats.
pub(super) const FORMATS: [&str; 8] =
    ["npy", "npz", "safetensors", "fvecs", "bvecs", "fbin", "u8bin", "i8bin"];

const MAX_LISTED: usize = 12;

/// An array in a file.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub element: Element,
    pub shape: Vec<u64>,
    pub prefix: u64,
    /// Where its first row starts in the file or, if it is `compressed`, in its member.
    pub offset: u64,
    /// Its place among the members of a compressed `.npz` file.
    pub compressed: Option<usize>,
}

pub(super) fn format_of(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Reads a header, and checks it against the file's size. The array may be empty.
pub(super) fn parse(
    path: &Path,
    mut file: impl Read + Seek,
    file_bytes: u64,
    tensor: Option<&str>,
) -> Result<Layout> {
    let file = &mut file;
    let layout = match (format_of(path).as_str(), tensor) {
        _ if file_bytes == 0 => Err(Error::invalid("the file is empty")),
        ("npz", _) => return npz::parse(file, file_bytes, tensor),
        ("safetensors", _) => safetensors::parse(file, file_bytes, tensor),
        (format, Some(name)) if FORMATS.contains(&format) => Err(Error::invalid(format!(
            "only .safetensors and .npz files have named tensors; leave out the name {name:?}"
        ))),
        ("npy", _) => npy::parse(file),
        ("fvecs", _) => vecs::parse_vecs(file, file_bytes, Element::F32),
        ("bvecs", _) => vecs::parse_vecs(file, file_bytes, Element::U8),
        ("fbin", _) => vecs::parse_bin(file, file_bytes, Element::F32),
        ("u8bin", _) => vecs::parse_bin(file, file_bytes, Element::U8),
        ("i8bin", _) => vecs::parse_bin(file, file_bytes, Element::I8),
        ("parquet" | "arrow" | "feather", _) => Err(Error::invalid(
            "only the Python package reads Parquet and Arrow; save the column as .npy",
        )),
        _ => Err(Error::invalid(format!("unknown format; the name must end in {}", formats()))),
    };
    layout?.within(file_bytes)
}

/// The formats, for messages.
pub(super) fn formats() -> String {
    let (last, others) = FORMATS.split_last().expect("there are formats");
    format!(".{} or .{last}", others.join(", ."))
}

impl Layout {
    /// An array with no prefixes.
    pub fn dense(element: Element, shape: Vec<u64>, offset: u64) -> Self {
        Self { element, shape, prefix: 0, offset, compressed: None }
    }

    pub fn rows(&self) -> u64 {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn row_shape(&self) -> &[u64] {
        self.shape.get(1..).unwrap_or_default()
    }

    pub fn columns(&self) -> u64 {
        self.row_shape().iter().copied().fold(1, u64::saturating_mul)
    }

    pub fn row_bytes(&self) -> u64 {
        self.columns().saturating_mul(self.element.bytes() as u64).saturating_add(self.prefix)
    }

    pub fn bytes(&self) -> u64 {
        self.rows().saturating_mul(self.row_bytes())
    }

    pub fn describe(&self) -> String {
        format!("{} rows of {} {} values", self.rows(), self.columns(), self.element)
    }

    pub fn within(self, file_bytes: u64) -> Result<Self> {
        let table = self.describe();
        Err(Error::invalid(match self.offset.saturating_add(self.bytes()) {
            u64::MAX => format!("the size of {table} overflows 64 bits; the header is damaged"),
            end if end > file_bytes => {
                format!("the file is truncated: {table} need {end} bytes, and it has {file_bytes}")
            }
            _ => return Ok(self),
        }))
    }
}

/// One of the arrays in a file that has several.
pub(super) struct Named {
    pub name: String,
    pub shape: Vec<u64>,
    /// Its type, as the file spells it.
    pub kind: String,
}

/// The place of the array with this name; or else of the only one, or the only two-dimensional one.
pub(super) fn choose(arrays: &[Named], name: Option<&str>) -> Result<usize> {
    let fits = |array: &Named| match name {
        Some(name) => array.name == name,
        None => arrays.len() == 1 || array.shape.len() == 2,
    };
    let fitting = Vec::from_iter((0..arrays.len()).filter(|&index| fits(&arrays[index])));
    let mut text = match (fitting.as_slice(), name) {
        (&[only], _) | (&[.., only], Some(_)) => return Ok(only),
        _ if arrays.is_empty() => return Err(Error::invalid("it has no tensors")),
        (_, Some(name)) => format!("there is no tensor {name:?}. It has:"),
        (_, None) => "name the tensor to use (--tensor, or tensor= in Python). It has:".into(),
    };
    // The largest first, since those are the ones worth paging.
    let mut sorted = Vec::from_iter(arrays);
    sorted.sort_by_key(|array| !array.shape.iter().copied().fold(1, u64::saturating_mul));
    for Named { name, shape, kind } in sorted.iter().take(MAX_LISTED) {
        text += &format!("\n  {} {shape:?} {}", name.escape_debug(), kind.escape_debug());
    }
    if arrays.len() > MAX_LISTED {
        text += &format!("\n  and {} more, none of them larger", arrays.len() - MAX_LISTED);
    }
    Err(Error::invalid(text))
}

/// Reads the next bytes of a header. Memory grows with what is there, not with what is asked for.
pub(super) fn take(header: &mut dyn Read, bytes: u64) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    if header.take(bytes).read_to_end(&mut out).map_err(unreadable)? as u64 != bytes {
        return Err(Error::invalid("the file is truncated: it ends inside its header"));
    }
    Ok(out)
}

/// Reads a little-endian number of up to 8 bytes.
pub(super) fn take_number(header: &mut dyn Read, bytes: u64) -> Result<u64> {
    Ok(take(header, bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// A failure that does not come from the system comes from a decoder, and so from the file's content.
pub(super) fn unreadable(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(_) => Error::with_source(ErrorKind::Io, "cannot read the file", cause),
        None => Error::with_source(ErrorKind::InvalidInput, "the file is damaged", cause),
    }
}

pub(super) fn about(path: &Path, error: Error) -> Error {
    Error::with_source(error.kind(), path.display(), error)
}
