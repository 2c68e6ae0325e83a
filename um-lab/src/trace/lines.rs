//! Numbered lines of bounded length, whichever of LF, CRLF and CR ends them.

use std::fmt::Display;
use std::io::{ErrorKind, Read};

use um_core::{Error, Result};

use super::{Bytes, read_error};

pub(super) const MAX_LINE_BYTES: usize = 1 << 16;

pub(super) struct Lines {
    source: Bytes,
    buffer: Box<[u8]>,
    /// The unread part of the buffer.
    start: usize,
    end: usize,
    /// How many bytes came from the source.
    offset: u64,
    number: u64,
    after_cr: bool,
}

impl Lines {
    pub fn new(source: Bytes) -> Self {
        let buffer = vec![0; 3 * MAX_LINE_BYTES].into();
        Self { source, buffer, start: 0, end: 0, offset: 0, number: 0, after_cr: false }
    }

    /// The next line's number, from 1, and its bytes without the line end.
    #[inline]
    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>> {
        loop {
            if self.after_cr && self.start < self.end {
                self.start += usize::from(self.buffer[self.start] == b'\n');
                self.after_cr = false;
            }
            let unread = &self.buffer[self.start..self.end];
            let found = memchr::memchr2(b'\n', b'\r', unread);
            let length = found.unwrap_or(unread.len());
            if length > MAX_LINE_BYTES {
                return Err(too_long(self.number + 1));
            }
            if found.is_some() {
                self.after_cr = unread[length] == b'\r';
            } else if self.refill()? {
                continue;
            } else if length == 0 {
                return Ok(None);
            }
            let line = self.start..self.start + length;
            self.start = self.end.min(line.end + 1);
            self.number += 1;
            return Ok(Some((self.number, &self.buffer[line])));
        }
    }

    /// Reads on. Returns false at the end of the stream.
    fn refill(&mut self) -> Result<bool> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        loop {
            match self.source.read(&mut self.buffer[self.end..]) {
                Ok(count) => {
                    self.end += count;
                    self.offset += count as u64;
                    return Ok(count > 0);
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(read_error(self.offset, cause)),
            }
        }
    }
}

pub(super) fn too_long(number: u64) -> Error {
    at_line(
        number,
        format!("longer than the limit of {MAX_LINE_BYTES} bytes; put one request on each line"),
    )
}

pub(super) fn at_line(number: u64, problem: impl Display) -> Error {
    Error::invalid(format!("line {number}: {problem}"))
}

/// Strips spaces, byte-order marks (joined files have them anywhere) and DOS's end-of-file mark.
pub(super) fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{1a}'))
}

/// Whether a trimmed line is blank or a comment. `*` is the separator of the LIRS traces.
pub(super) fn is_idle(line: &str) -> bool {
    line.is_empty()
        || line == "*"
        || is_comment(line)
        || ["//", "```"].iter().any(|mark| line.starts_with(mark))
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
