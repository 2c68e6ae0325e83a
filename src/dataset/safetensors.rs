//! The header of `.safetensors` files, and the choice of one tensor in it.

use std::io::Read;
use std::ops::Range;

use safetensors::tensor::Metadata;

use super::Element;
use super::header::{Layout, Named, choose, take, take_number};
use crate::{Error, ErrorKind, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A tensor's name, its type as the format spells it, its shape, and the bytes of the file it takes.
pub(super) type Listed = (String, String, Vec<usize>, Range<u64>);

/// The header, and where in the file the tensors start.
fn read_header(file: &mut dyn Read, file_bytes: u64) -> Result<(Metadata, u64)> {
    let length = take_number(file, 8)?;
    if length.to_le_bytes() == *b"version " {
        return Err(Error::invalid(
            "this is a Git LFS pointer; fetch the file with `git lfs pull`",
        ));
    } else if length > MAX_HEADER_BYTES {
        return Err(Error::invalid(format!(
            "this is not a .safetensors file: its header would have {length} bytes, \
             and the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let header: Metadata = serde_json::from_slice(&take(file, length)?).map_err(|cause| {
        Error::with_source(ErrorKind::InvalidInput, "the header is damaged", cause)
    })?;
    let start = 8 + length;
    let end = start.saturating_add(header.data_len() as u64);
    if end > file_bytes {
        return Err(Error::invalid(format!(
            "the file is truncated: its tensors need {end} bytes, and it has {file_bytes}"
        )));
    }
    Ok((header, start))
}

pub(super) fn tensors(file: &mut dyn Read, file_bytes: u64) -> Result<Vec<Listed>> {
    let (header, start) = read_header(file, file_bytes)?;
    let listed = header.offset_keys().into_iter().filter_map(|name| {
        let info = header.info(&name)?;
        let bytes = start + info.data_offsets.0 as u64..start + info.data_offsets.1 as u64;
        Some((name, info.dtype.to_string(), info.shape.clone(), bytes))
    });
    Ok(listed.collect())
}

pub(super) fn parse(file: &mut dyn Read, file_bytes: u64, name: Option<&str>) -> Result<Layout> {
    let named = |(name, kind, shape, bytes): Listed| {
        let shape = shape.into_iter().map(|length| length as u64).collect();
        (Named { name, shape, kind }, bytes.start)
    };
    let (arrays, offsets): (Vec<_>, Vec<_>) =
        tensors(file, file_bytes)?.into_iter().map(named).unzip();
    let chosen = choose(&arrays, name)?;
    let Named { name, shape, kind } = &arrays[chosen];
    let element = Element::of_safetensors(kind).ok_or_else(|| {
        Error::invalid(format!(
            "the type {kind} of tensor {name:?} is not supported; save it as F16, BF16 or a wider one"
        ))
    })?;
    Ok(Layout::dense(element, shape.clone(), offsets[chosen]))
}
