//! NumPy's `.npz` files: zip archives of `.npy` files.
//!
//! `numpy.savez` stores them as they are, so they are paged from the archive. Those of
//! `savez_compressed` have no fixed place for a row, and are unpacked first.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};

use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::header::{Layout, Named, choose, unreadable};
use super::npy;
use crate::{Error, ErrorKind, Result};

fn damaged(cause: ZipError) -> Error {
    let message = "this is no .npz archive that NumPy wrote, or it is truncated or damaged";
    Error::with_source(ErrorKind::InvalidInput, message, cause)
}

pub(super) fn parse(file: impl Read + Seek, file_bytes: u64, name: Option<&str>) -> Result<Layout> {
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    let (mut arrays, mut places) = (Vec::new(), Vec::new());
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(damaged)?;
        let path = String::from_utf8_lossy(member.name_raw()).into_owned();
        if let Some(name) = path.strip_suffix(".npy") {
            // What is wrong with an array matters only if it is the one chosen.
            let (shape, kind) = npy::summary(&mut member).unwrap_or_default();
            arrays.push(Named { name: name.into(), shape, kind });
            places.push(index);
        }
    }
    let chosen = choose(&arrays, name)?;
    let mut member = archive.by_index(places[chosen]).map_err(damaged)?;
    let layout = npy::parse(&mut member).and_then(|layout| layout.within(member.size()));
    let layout = layout.map_err(|error| {
        Error::with_source(error.kind(), format!("tensor {:?}", arrays[chosen].name), error)
    })?;
    match (member.compression(), member.data_start()) {
        (CompressionMethod::Stored, Some(start)) => {
            Layout { offset: start.saturating_add(layout.offset), ..layout }.within(file_bytes)
        }
        _ => Ok(Layout { compressed: Some(places[chosen]), ..layout }),
    }
}

/// Writes the rows of a compressed member to `out`, and checks its checksum.
pub(super) fn unpack(file: &File, index: usize, layout: &Layout, mut out: &File) -> Result<()> {
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    let mut member = archive.by_index(index).map_err(damaged)?;
    io::copy(&mut (&mut member).take(layout.offset), &mut io::sink()).map_err(unreadable)?;
    let (mut left, mut buffer) = (layout.bytes(), vec![0; 1 << 20]);
    while left > 0 {
        let part = &mut buffer[..left.min(1 << 20) as usize];
        member.read_exact(part).map_err(unreadable)?;
        out.write_all(part).map_err(no_room)?;
        left -= part.len() as u64;
    }
    io::copy(&mut member, &mut io::sink()).map(drop).map_err(unreadable)
}

pub(super) fn no_room(cause: io::Error) -> Error {
    let message = format!(
        "cannot unpack it to {}; set TMPDIR, or save it with numpy.savez, which is paged as it is",
        std::env::temp_dir().display()
    );
    Error::with_source(ErrorKind::Io, message, cause)
}
