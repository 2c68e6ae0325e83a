//! Strips compression and UTF-16 from a stream, and tells its format from its first bytes.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};

use um_core::{Error, Result, record};

use super::{Bytes, Format, empty, klog, lines, oracle, read_error, rejoin};

const HEAD_BYTES: u64 = 16 << 10;
/// A file compressed twice by mistake is read; one that unpacks to itself is not.
const MAX_LAYERS: usize = 3;

/// The format, and the plain bytes from their start.
pub(super) fn open(mut bytes: Bytes, format: Option<Format>) -> Result<(Format, Bytes)> {
    for _ in 0..=MAX_LAYERS {
        let mut head = Vec::new();
        let read = bytes.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
        if let Err(cause) = read {
            // A recording is good up to any cut, a cut in its compression too.
            if head.starts_with(record::MAGIC) {
                return Ok((Format::Um, rejoin(head, Box::new(io::empty()))));
            }
            return Err(read_error(head.len() as u64, cause));
        }
        bytes = match head[..] {
            [] => return Err(empty()),
            [0x1f, 0x8b, 8, ..] => Box::new(flate2::read::MultiGzDecoder::new(rejoin(head, bytes))),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Box::new(
                zstd::Decoder::new(rejoin(head, bytes)).map_err(|cause| read_error(0, cause))?,
            ),
            _ => match utf16_order(&head).filter(|_| format != Some(Format::OracleGeneral)) {
                Some(unit) => Box::new(Utf16 {
                    units: BufReader::new(rejoin(head, bytes)),
                    unit,
                    ready: VecDeque::new(),
                }),
                None => {
                    return Ok((format.map_or_else(|| detect(&head), Ok)?, rejoin(head, bytes)));
                }
            },
        };
    }
    Err(Error::invalid(format!("it is compressed more than {MAX_LAYERS} times; unpack it first")))
}

fn detect(head: &[u8]) -> Result<Format> {
    const ARCHIVES: [(&[u8], &str); 4] = [
        (b"\xfd7zXZ\0", "an xz file"),
        (b"BZh91AY", "a bzip2 file"),
        (b"PK\x03\x04", "a zip archive or a workbook"),
        (b"\x04\x22\x4d\x18", "an lz4 file"),
    ];
    if head.starts_with(record::MAGIC) {
        return Ok(Format::Um);
    }
    if let Some((_, kind)) = ARCHIVES.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(Error::invalid(format!(
            "it is {kind}; unpack it or save it as CSV (only gzip and zstd are read directly)"
        )));
    }
    let controls = head.iter().filter(|byte| matches!(byte, 0..=8 | 14..=26 | 0xff)).count();
    if controls > 1 && controls * 25 > head.len() {
        if oracle::is_plausible(head) {
            return Ok(Format::OracleGeneral);
        }
        return Err(Error::invalid(
            "it is neither text nor a known binary trace; if it holds oracleGeneral records, \
             pass --format oracleGeneral",
        ));
    }
    let text = String::from_utf8_lossy(head);
    let mut content =
        text.split(['\n', '\r']).map(lines::trim).filter(|line| !lines::is_idle(line));
    Ok(if content.clone().take(32).any(|line| klog::payload(line).is_some()) {
        Format::UvmEval
    } else if content
        .next()
        .is_some_and(|line| line == "[" || line.trim_start_matches(['[', ' ']).starts_with('{'))
    {
        Format::JsonLines
    } else {
        Format::Csv
    })
}

/// How to read a code unit, if the head is UTF-16 text with a byte-order mark.
fn utf16_order(head: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    let unit = match head {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return None,
    };
    // Binary records can begin with the same two bytes.
    head.as_chunks().0.iter().take(32).all(|pair| unit(*pair) >= 9).then_some(unit)
}

/// UTF-16 as UTF-8. Half of a surrogate pair becomes U+FFFD, which only titles and comments see.
struct Utf16 {
    units: BufReader<Bytes>,
    unit: fn([u8; 2]) -> u16,
    ready: VecDeque<u8>,
}

impl Read for Utf16 {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.ready.len() < out.len() && !self.units.fill_buf()?.is_empty() {
            let mut pair = [0; 2];
            self.units.read_exact(&mut pair)?;
            let letter = char::from_u32((self.unit)(pair).into()).unwrap_or('\u{fffd}');
            self.ready.extend(letter.encode_utf8(&mut [0; 4]).bytes());
        }
        self.ready.read(out)
    }
}
