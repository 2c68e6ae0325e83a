//! Numbered lines of bounded length, whichever of LF, CRLF and CR ends them, and the errors of
//! reading.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Read};

use um_core::{Error, ErrorKind, Result};

pub(crate) type Bytes = Box<dyn Read + Send>;

pub(super) const MAX_LINE_BYTES: usize = 1 << 16;

pub(super) struct Lines {
    source: Bytes,
    limit: usize,
    buffer: Vec<u8>,
    /// Where the unread part of the buffer starts.
    start: usize,
    /// How many bytes came from the source.
    offset: u64,
    /// The number of the last line, from 1.
    pub number: u64,
}

impl Lines {
    pub fn new(source: Bytes, limit: usize) -> Self {
        Self { source, limit, buffer: Vec::new(), start: 0, offset: 0, number: 0 }
    }

    /// The next line's number and text. Bytes that are not UTF-8 are escaped, so keys stay apart.
    pub fn next(&mut self) -> Result<Option<(u64, Cow<'_, str>)>> {
        let length = loop {
            let unread = &self.buffer[self.start..];
            let length = memchr::memchr2(b'\n', b'\r', unread).unwrap_or(unread.len());
            if length > self.limit {
                return Err(too_long(self.number + 1, self.limit));
            }
            // The byte after the line's end may be the LF of a CRLF.
            if length + 1 < unread.len() || !self.refill()? {
                break length;
            }
        };
        let (line, rest) = self.buffer[self.start..].split_at(length);
        self.start += length + if rest.starts_with(b"\r\n") { 2 } else { rest.len().min(1) };
        if line.is_empty() && rest.is_empty() {
            return Ok(None);
        }
        self.number += 1;
        let chunks = line.utf8_chunks();
        let escaped =
            chunks.map(|part| format!("{}{}", part.valid(), part.invalid().escape_ascii()));
        Ok(Some((self.number, str::from_utf8(line).map_or_else(|_| escaped.collect(), Cow::from))))
    }

    /// The value of the next line, if it is at hand and holds digits alone, too few to overflow.
    #[inline]
    pub fn next_decimal(&mut self) -> Option<u64> {
        let unread: &[u8; 21] = self.buffer[self.start..].first_chunk()?;
        let digits = unread[..19].iter().take_while(|byte| byte.is_ascii_digit());
        let (length, value) =
            digits.fold((0, 0), |(n, sum), d| (n + 1, sum * 10 + u64::from(d - b'0')));
        self.start += match unread[length..] {
            [b'\n', ..] if length > 0 => length + 1,
            [b'\r', b'\n', ..] if length > 0 => length + 2,
            _ => return None,
        };
        self.number += 1;
        Some(value)
    }

    /// Reads on. Returns false at the end of the stream.
    fn refill(&mut self) -> Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let read = self.source.by_ref().take(1 << 17).read_to_end(&mut self.buffer);
        let count = read.map_err(|cause| read_error(self.offset, cause))?;
        self.offset += count as u64;
        Ok(count > 0)
    }
}

/// Strips spaces, byte-order marks (joined files have them anywhere) and DOS's end-of-file mark.
pub(super) fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{1a}'))
}

/// Whether a trimmed line is blank or a comment. `*` is the separator of the LIRS traces, and
/// valgrind's own lines begin with a process number between two `==` or `--`.
pub(super) fn is_idle(line: &str) -> bool {
    let is_valgrinds = |mark| {
        let process = line.strip_prefix(mark).and_then(|rest| rest.split_once(mark));
        process.is_some_and(|(process, _)| process.parse::<u32>().is_ok())
    };
    matches!(line, "" | "*")
        || is_comment(line)
        || ["//", "```"].iter().any(|mark| line.starts_with(mark))
        || ["==", "--"].into_iter().any(is_valgrinds)
}

/// A spreadsheet's error values begin with `#` too, and their rows must not vanish.
pub(super) fn is_comment(text: &str) -> bool {
    const ERRORS: [&str; 8] =
        ["N/A", "DIV/0!", "NAME?", "NULL!", "NUM!", "REF!", "SPILL!", "VALUE!"];
    text.strip_prefix('#').is_some_and(|rest| !ERRORS.iter().any(|error| rest.starts_with(error)))
}

/// The start of a user's text, quoted and escaped for a message.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

pub(super) fn at_line(number: u64, problem: impl Display) -> Error {
    Error::invalid(format!("line {number}: {problem}"))
}

pub(super) fn too_long(number: u64, limit: usize) -> Error {
    at_line(number, format!("longer than the limit of {limit} bytes; put one request on each line"))
}

pub(crate) fn empty() -> Error {
    Error::invalid("the trace is empty: it holds no requests; give one with at least one page id")
}

/// A failed read. Decompressors report damaged input with no system error code.
pub(crate) fn read_error(offset: u64, cause: io::Error) -> Error {
    if cause.raw_os_error().is_some() {
        return Error::with_source(ErrorKind::Io, format!("cannot read past byte {offset}"), cause);
    }
    Error::invalid(format!(
        "the data is truncated or damaged after byte offset {offset} of its content ({cause}); \
         copy or compress the file again"
    ))
}
