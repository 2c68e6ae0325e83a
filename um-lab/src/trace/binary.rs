//! Records of a fixed size: raw integers, NumPy's `.npy` and libCacheSim's `oracleGeneral`.
//!
//! The last is a little-endian time, id, size and next use in 24 bytes. Next uses are wrong in a
//! file that was cut, so replay computes its own.

use std::io::{self, Read};

use regex_lite::Regex;
use um_core::{Error, Result};

use super::flags::{Flags, Format};
use super::lines::{Bytes, excerpt, read_error};
use super::requests::{Collector, Op};

fn field<const N: usize>(record: &[u8], at: usize) -> [u8; N] {
    record[at..at + N].try_into().expect("it has N bytes")
}

/// The format has no header. But a next use is a request's index or a mark for "never", and objects
/// have sizes, where raw integers would have their upper halves.
pub(super) fn is_oracle_general(head: &[u8]) -> bool {
    let records = head.as_chunks::<24>().0;
    let next_uses = || records.iter().map(|record| i64::from_le_bytes(field(record, 16)));
    let under =
        |limit: i64| next_uses().filter(|at| (-2..limit).contains(at) || *at == i64::MAX).count();
    under(1 << 48) == records.len()
        && under(1 << 32) * 2 > records.len()
        && records.iter().any(|record| field(record, 12) != [0; 4])
}

pub(super) fn read(
    bytes: Bytes,
    head: &[u8],
    format: Format,
    flags: &Flags,
    out: &mut Collector<'_>,
) -> Result<()> {
    let (addresses, sized) = (flags.addresses() == Some(true), flags.get("ignore") != Some("size"));
    match format {
        Format::U32 => each(bytes, 0, 4, |id| out.push(u32::from_le_bytes(field(id, 0)).into())),
        Format::U64 => each(bytes, 0, 8, |id| out.push(u64::from_le_bytes(field(id, 0)))),
        Format::Npy => return read_npy(bytes, head, out),
        _ => each(bytes, 0, 24, |record| {
            let id = u64::from_le_bytes(field(record, 4));
            match u32::from_le_bytes(field(record, 12)) {
                // libCacheSim passes over these too.
                0 if sized => out.skip("of size 0", 1),
                size if sized && addresses => {
                    for page in out.pages(id, size.into()).map_err(Error::invalid)? {
                        out.push_page(page, Op::Read)?;
                    }
                }
                _ => out.push(id)?,
            }
            Ok(())
        }),
    }
    .map(drop)
}

/// Visits the records from byte `offset` on, and counts them.
#[inline(always)]
fn each(
    mut bytes: Bytes,
    mut offset: u64,
    size: usize,
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    io::copy(&mut bytes.by_ref().take(offset), &mut io::sink()).map_err(|e| read_error(0, e))?;
    let (start, mut block) = (offset, Vec::with_capacity(size << 12));
    loop {
        block.clear();
        let read = bytes.by_ref().take((size as u64) << 12).read_to_end(&mut block);
        read.map_err(|cause| read_error(offset + block.len() as u64, cause))?;
        block.chunks_exact(size).try_for_each(&mut visit)?;
        let rest = block.len() % size;
        offset += (block.len() - rest) as u64;
        if rest > 0 {
            return Err(Error::invalid(format!(
                "the record at byte offset {offset} is truncated: it has {rest} of {size} bytes; \
                 copy the file again, or pass another --format"
            )));
        } else if block.is_empty() {
            return Ok((offset - start) / size as u64);
        }
    }
}

fn read_npy(bytes: Bytes, head: &[u8], out: &mut Collector<'_>) -> Result<()> {
    let header = match head {
        [b'\x93', _, _, _, _, _, 1, _, a, b, ..] => {
            10..10 + usize::from(u16::from_le_bytes([*a, *b]))
        }
        [b'\x93', _, _, _, _, _, _, _, a, b, 0, 0, ..] => {
            12..12 + usize::from(u16::from_le_bytes([*a, *b]))
        }
        _ => 0..0,
    };
    let text = String::from_utf8_lossy(head.get(header.clone()).unwrap_or_default());
    let find = |pattern| Regex::new(pattern).expect("tested").captures(&text);
    let kind = find(r#"descr['"]: *['"]([<>|=])([iu])([1248])['"]"#);
    let shape = find(r#"shape['"]: *\((?:1, *)?(\d{1,19})L?(?:, *1?)?\)"#);
    let (Some((_, [order, sign, size])), Some(shape)) = (kind.map(|kind| kind.extract()), shape)
    else {
        let text = text.replace("'fortran_order': False, ", "").replace('\'', "");
        return Err(Error::invalid(format!(
            "its .npy header {} is not that of a one-dimensional array of integers; save one, as \
             with numpy.save(path, ids.ravel().astype('int64'))",
            excerpt(text.trim())
        )));
    };
    let (size, mut index) = (size.parse().expect("a digit"), 0u64);
    let found = each(bytes, header.end as u64, size, |item| {
        let append = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
        let value =
            if order == ">" { item.iter().fold(0, append) } else { item.iter().rfold(0, append) };
        if sign == "i" && value >> (8 * size - 1) != 0 {
            return Err(Error::invalid(format!(
                "item {index} is negative; remove it if it is padding, or save ids.view('uint{}')",
                8 * size
            )));
        }
        index += 1;
        out.push(value)
    })?;
    if shape[1].parse() != Ok(found) {
        return Err(Error::invalid(format!(
            "it is truncated or has been added to: its header gives {} items, and it holds {found}; \
             save the array again",
            &shape[1]
        )));
    }
    Ok(())
}
