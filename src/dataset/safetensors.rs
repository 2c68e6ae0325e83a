//! The header of `.safetensors` files, and the choice of one tensor in it.

use std::io::Read;
use std::ops::Range;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Element, Layout, take, take_number};
use crate::{Error, ErrorKind, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_LISTED: usize = 12;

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
    let (header, start) = read_header(file, file_bytes)?;
    let mut tables = header.offset_keys();
    tables.retain(|name| header.info(name).is_some_and(|info| info.shape.len() == 2));
    let name = match (name, tables.as_slice()) {
        (Some(name), _) => name,
        (None, [only]) => only,
        (None, []) => return Err(Error::invalid("it has no two-dimensional tensor")),
        (None, _) => {
            let choices = list(&header, tables);
            return Err(Error::invalid(format!("name the tensor to use (--tensor). {choices}")));
        }
    };
    let Some(info) = header.info(name) else {
        let unknown = format!("there is no tensor {name:?}");
        return Err(Error::invalid(format!("{unknown}. {}", list(&header, tables))));
    };
    let element = match info.dtype {
        Dtype::U8 => Element::U8,
        Dtype::F16 => Element::F16,
        Dtype::BF16 => Element::Bf16,
        Dtype::F32 => Element::F32,
        Dtype::F64 => Element::F64,
        other => {
            return Err(Error::invalid(format!(
                "the type {other} of tensor {name:?} is not supported; \
                 save it as F16, BF16, F32, F64 or U8"
            )));
        }
    };
    let shape: Vec<u64> = info.shape.iter().map(|&length| length as u64).collect();
    Layout::dense(element, &shape, start + info.data_offsets.0 as u64)
}

/// The largest tables first, since those are the ones worth paging.
fn list(header: &Metadata, names: Vec<String>) -> String {
    let mut tables: Vec<_> =
        names.iter().filter_map(|name| Some((name, header.info(name)?))).collect();
    tables.sort_by_key(|(_, info)| std::cmp::Reverse(info.data_offsets.1 - info.data_offsets.0));
    if tables.is_empty() {
        return "It has no two-dimensional tensor".into();
    }
    let mut text = String::from("The two-dimensional ones are:");
    for (name, info) in tables.iter().take(MAX_LISTED) {
        text += &format!("\n  {} {:?} {}", name.escape_debug(), info.shape, info.dtype);
    }
    if tables.len() > MAX_LISTED {
        text += &format!("\n  and {} more, none of them larger", tables.len() - MAX_LISTED);
    }
    text
}
