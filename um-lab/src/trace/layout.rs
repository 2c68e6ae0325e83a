//! Cuts lines into fields, and finds a table's separator, header and first row in its first lines.
//!
//! Only lines above the first row of data are ever passed over as a title, so no request is lost
//! in silence.

use std::ops::Range;

use super::columns::{Choice, is_bare_hex, number};
use super::lines::{is_comment, is_idle, trim};

/// Runs of spaces and tabs separate the fields; also the separator of a table with one column.
const SPACES: u8 = b' ';
/// How many lines of title may stand above the table.
const MAX_TITLE_LINES: usize = 32;

/// Finds the fields of a line, without their quotes, the spaces around them and empty ones at
/// the end. Returns false if the line ends inside quotes.
///
/// The `csv` crate would keep the quotes of `a, "b"`, and has no limit on a record's length.
pub(super) fn split(line: &str, separator: u8, fields: &mut Vec<Range<usize>>) -> bool {
    let bytes = line.as_bytes();
    let is_separator = |byte: &u8| *byte == separator || (separator == SPACES && *byte == b'\t');
    let is_padding = |byte: &u8| *byte == b' ' || (*byte == b'\t' && separator != b'\t');
    fields.clear();
    let mut at = 0;
    while at < bytes.len() {
        at += bytes[at..].iter().take_while(|byte| is_padding(byte)).count();
        let start = at;
        match bytes.get(at) {
            Some(b'#') if separator == SPACES && is_comment(&line[at..]) => break,
            // A doubled quote reads as one quoted run after another.
            Some(b'"') => {
                while bytes.get(at) == Some(&b'"') {
                    let Some(length) = memchr::memchr(b'"', &bytes[at + 1..]) else { return false };
                    at += length + 2;
                }
            }
            _ => {}
        }
        at += bytes[at..].iter().take_while(|byte| !is_separator(byte)).count();
        fields.push(start..at);
        at += 1;
    }
    while fields.last().is_some_and(|last| value(line, last).is_empty()) {
        fields.pop();
    }
    true
}

pub(super) fn value<'a>(line: &'a str, field: &Range<usize>) -> &'a str {
    let text = trim(&line[field.clone()]);
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, trim)
}

fn values(line: &str, separator: u8) -> Vec<String> {
    let mut fields = Vec::new();
    split(line, separator, &mut fields);
    fields.iter().map(|field| value(line, field).to_owned()).collect()
}

fn is_numeric(text: &str) -> bool {
    number(text).is_some() || is_bare_hex(text)
}

/// Whether a row could be data, sound or not: `-5` and `12x` are mistakes to report, not titles.
fn is_data(row: &[String]) -> bool {
    let starts_like_a_number = |text: &str| {
        text.trim_start_matches(['-', '+', '.', '\u{2212}'])
            .starts_with(|c: char| c.is_numeric() || c == '#')
    };
    match row {
        [only] => is_numeric(only) || (starts_like_a_number(only) && !only.contains(' ')),
        _ => row.iter().any(|text| is_numeric(text)),
    }
}

/// Whether a row below the header gives its columns' units.
fn is_units(row: &[String]) -> bool {
    const UNITS: [&str; 10] = ["", "-", "s", "ms", "us", "ns", "count", "bytes", "hex", "pages"];
    let bracketed = |text: &str| text.starts_with(['(', '[']) && text.ends_with([')', ']']);
    row.len() > 1
        && row.iter().all(|text| bracketed(text) || UNITS.contains(&text.to_lowercase().as_str()))
}

/// The first separator, in order of certainty, that stands outside quotes.
fn separator_of(line: &str) -> u8 {
    let unquoted =
        |separator: &u8| line.split('"').step_by(2).any(|part| part.contains(*separator as char));
    b"\t;,|".iter().copied().find(unquoted).unwrap_or(SPACES)
}

/// Whether a quoted field goes on in the next line, judged before the separator is known.
pub(super) fn ends_in_quotes(line: &str) -> bool {
    !split(line, separator_of(line), &mut Vec::new())
}

/// The commonest item; among equals the last, which is furthest from any title.
fn commonest<T: Copy + PartialEq>(items: &[T]) -> Option<T> {
    items.iter().copied().max_by_key(|item| items.iter().filter(|other| *other == item).count())
}

pub(super) struct Layout {
    pub separator: u8,
    /// The header's names; none if there is no header.
    pub names: Vec<String>,
    /// The position in the sample where the data starts.
    pub start: usize,
    /// The sample's rows of data.
    pub rows: Vec<Vec<String>>,
    /// The most fields that a row may have.
    pub width: usize,
}

impl Layout {
    pub fn find(sample: &[&str], choice: &Choice) -> Self {
        let content = || (0..sample.len()).filter(|at| !is_idle(trim(sample[*at])));
        let shapes: Vec<(u8, usize)> = content()
            .map(|at| separator_of(sample[at]))
            .zip(content())
            .map(|(separator, at)| (separator, values(sample[at], separator)))
            .filter(|(_, row)| is_data(row))
            .map(|(separator, row)| (separator, row.len()))
            .collect();
        let (separator, width) = commonest(&shapes)
            .or_else(|| content().next_back().map(|at| (separator_of(sample[at]), 1)))
            .unwrap_or((SPACES, 1));
        let mut rows: Vec<(usize, Vec<String>)> = content()
            .map(|at| (at, values(sample[at], separator)))
            .filter(|(_, row)| !row.is_empty())
            .collect();

        // With spaces for a separator, only its width tells a header from a title.
        let fits =
            |row: &[String]| row.len() == width || (separator != SPACES && row.len() > width);
        let is_known_header = |row: &[String]| {
            fits(row) && !is_data(row) && row.iter().any(|name| choice.accepts(name))
        };
        let is_prose = |row: &[String]| {
            !is_data(row) || (row.len() != width && row[0].starts_with(char::is_alphabetic))
        };
        let top = &rows[..rows.len().min(MAX_TITLE_LINES + 2)];
        // Details of an export, such as `Rows,100`, may stand above a header that names the pages.
        let known = top
            .iter()
            .take_while(|(_, row)| {
                is_prose(row) || row[0].len() > 2 && row[0].starts_with(char::is_alphabetic)
            })
            .position(|(_, row)| is_known_header(row));
        let first = match known {
            Some(header) => header + 1,
            None => top.iter().position(|(_, row)| !is_prose(row)).unwrap_or(0),
        };
        let start = rows.get(first).map_or(sample.len(), |(at, _)| *at);
        let above = first.checked_sub(1).map(|at| rows[at].1.clone()).filter(|row| fits(row));
        // NumPy writes its header as a comment.
        let commented = || {
            let row = values(trim(sample[start.checked_sub(1)?]).strip_prefix('#')?, separator);
            is_known_header(&row).then_some(row)
        };
        let names = above.or_else(commented).unwrap_or_default();
        let units = !names.is_empty() && rows.get(first).is_some_and(|(_, row)| is_units(row));
        let first = first + usize::from(units);
        let start = rows.get(first).map_or(sample.len(), |(at, _)| *at);
        let rows = rows.drain(first..).map(|(_, row)| row).collect();
        Self { separator, width: width.max(names.len()), names, start, rows }
    }
}
