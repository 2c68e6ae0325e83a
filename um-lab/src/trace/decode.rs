//! Strips compression from a stream, tells its format from its first bytes, and decodes text.

use std::io::{self, Cursor, Read};
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytes;
use um_core::{Error, Result, record};

use super::flags::Format;
use super::lines::{Bytes, empty, is_idle, read_error, trim};
use super::{binary, klog, launches};

/// A file compressed twice by mistake is read; one that unpacks to itself is not.
const MAX_LAYERS: usize = 3;
/// The most memory that an xz file may ask for. `xz -9` takes 65 MiB.
const MAX_XZ_KIB: u32 = 1 << 20;

/// A stream's first bytes, from which its format and layout are judged.
pub(super) type Head = Arc<[u8]>;

/// The format, the head, and the plain bytes from their start.
pub(super) fn open(mut bytes: Bytes, format: Option<Format>) -> Result<(Format, Head, Bytes)> {
    for _ in 0..=MAX_LAYERS {
        let (head, whole) = peek(bytes, 16 << 10)?;
        bytes = match head[..] {
            [] => return Err(empty()),
            [0x1f, 0x8b, 8, ..] => Box::new(flate2::read::MultiGzDecoder::new(whole)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::new(whole).map_err(|cause| read_error(0, cause))?)
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new_mem_limit(
                io::BufReader::new(whole),
                true,
                MAX_XZ_KIB,
            )),
            _ => {
                use Format::{Csv, JsonLines, Launches, Text, UvmEval};
                let kind = format.map_or_else(|| detect(&head), Ok)?;
                if !matches!(kind, Text | Csv | JsonLines | UvmEval | Launches) {
                    return Ok((kind, head, whole));
                }
                let (head, text) = peek(Box::new(DecodeReaderBytes::new(whole)), 2 << 20)?;
                return Ok((format.unwrap_or_else(|| detect_text(&head)), head, text));
            }
        };
    }
    Err(Error::invalid(format!("it is compressed more than {MAX_LAYERS} times; unpack it first")))
}

fn peek(mut bytes: Bytes, length: u64) -> Result<(Head, Bytes)> {
    let mut head = Vec::new();
    match bytes.by_ref().take(length).read_to_end(&mut head) {
        Ok(_) => {}
        // A recording is good up to any cut, a cut in its compression too.
        Err(_) if head.starts_with(record::MAGIC) => bytes = Box::new(io::empty()),
        Err(cause) => return Err(read_error(head.len() as u64, cause)),
    }
    let head = Head::from(head);
    Ok((head.clone(), Box::new(Cursor::new(head).chain(bytes))))
}

/// One of the binary formats, or [`Format::Text`] for any text.
fn detect(head: &[u8]) -> Result<Format> {
    const FOREIGN: [(usize, &[u8], &str); 5] = [
        (0, b"BZh91AY", "a bzip2 file"),
        (0, b"PK\x03\x04", "a zip or .npz archive, or a workbook"),
        (0, b"\x04\x22\x4d\x18", "an lz4 file"),
        (0, b"PAR1\x15", "a Parquet file"),
        (257, b"ustar", "a tar archive"),
    ];
    let has = |at: usize, magic: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let controls = head.iter().filter(|byte| matches!(byte, 0..=8 | 14..=26 | 0xff)).count();
    if has(0, record::MAGIC) {
        Ok(Format::Um)
    } else if has(0, b"\x93NUMPY") {
        Ok(Format::Npy)
    } else if let Some((.., kind)) = FOREIGN.iter().find(|row| controls > 0 && has(row.0, row.1)) {
        Err(Error::invalid(format!(
            "it is {kind}; unpack it or save it as CSV (gzip, zstd and xz are read directly)"
        )))
    } else if controls > 1 && binary::is_oracle_general(head) {
        Ok(Format::OracleGeneral)
    } else if controls < 2
        || controls * 25 <= head.len()
        || has(0, b"\xff\xfe")
        || has(0, b"\xfe\xff")
    {
        Ok(Format::Text)
    } else {
        Err(Error::invalid(
            "it is neither text nor a known binary trace; pass --format u64 or --format u32 for raw \
             little-endian integers, or --format oracleGeneral for libCacheSim's records",
        ))
    }
}

fn detect_text(head: &[u8]) -> Format {
    let text = String::from_utf8_lossy(head);
    let mut content = text.split(['\n', '\r']).map(trim).filter(|line| !is_idle(line));
    let is_json = |line: &str| {
        let is_object = line.trim_start_matches(['[', ' ']).starts_with('{');
        is_object || line == "[" || serde_json::from_str::<Vec<u64>>(line).is_ok()
    };
    match () {
        _ if klog::is_log(content.clone(), &text) => Format::UvmEval,
        _ if launches::is_launches(content.clone()) => Format::Launches,
        _ if content.next().is_some_and(is_json) => Format::JsonLines,
        _ => Format::Csv,
    }
}
