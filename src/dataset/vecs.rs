//! The formats of nearest-neighbour benchmarks: `.fvecs` and `.bvecs`, where each row starts with
//! its length, and `.fbin`, `.u8bin` and `.i8bin`, where the file starts with its shape.
//!
//! None has a signature, so the file's size must fit exactly: that is what catches a wrong format.

use std::io::Read;

use super::Element;
use super::header::{Layout, take_number};
use crate::{Error, Result};

pub(super) fn parse_vecs(file: &mut dyn Read, file_bytes: u64, element: Element) -> Result<Layout> {
    let columns = take_number(file, 4)? as i32;
    let Ok(columns @ 1..) = u64::try_from(columns) else {
        return Err(Error::invalid(format!(
            "row 0 gives its dimension as {columns}; each row must start with a positive \
             little-endian 32-bit dimension"
        )));
    };
    let row_bytes = 4 + columns * element.bytes() as u64;
    let (rows, left) = (file_bytes / row_bytes, file_bytes % row_bytes);
    if left != 0 {
        return Err(Error::invalid(format!(
            "the file is truncated, or its rows differ in dimension: {rows} rows of {columns} \
             {element} values leave {left} bytes, where a row has {row_bytes}"
        )));
    }
    Ok(Layout { prefix: 4, ..Layout::dense(element, vec![rows, columns], 0) })
}

pub(super) fn check_prefix(prefix: &[u8], row: usize, columns: usize) -> Result<()> {
    match prefix.try_into().map(i32::from_le_bytes) {
        Ok(stated) if stated as usize != columns => Err(Error::invalid(format!(
            "row {row} gives its dimension as {stated}, and row 0 as {columns}; \
             all rows must have the same dimension"
        ))),
        _ => Ok(()),
    }
}

pub(super) fn parse_bin(file: &mut dyn Read, file_bytes: u64, element: Element) -> Result<Layout> {
    let shape = vec![take_number(file, 4)?, take_number(file, 4)?];
    let layout = Layout::dense(element, shape, 8).within(file_bytes)?;
    match 8 + layout.bytes() {
        end if end < file_bytes => Err(Error::invalid(format!(
            "the header gives {}, which end at byte {end}, but the file has {file_bytes}; \
             correct the header or the format",
            layout.describe()
        ))),
        _ => Ok(layout),
    }
}
