//! Finds a table's separator, its header and its first row of data in its first lines.

use std::io::Cursor;

use um_core::Result;

use super::column::{Role, role};
use super::decode::Head;
use super::flags::{Flags, simplify};
use super::lines::{Lines, MAX_LINE_BYTES, at_line, empty, excerpt, trim};
use super::rows::{Row, Rows};
use super::values::{self, is_bare_hex, is_numeric, is_time, most};

/// In order of certainty. The last is also that of a table with one column.
const SEPARATORS: [&[u8]; 5] = [b"\t", b";", b",", b"|", b" \t"];
/// How many lines of title may stand above the table.
const MAX_TITLE_LINES: usize = 32;

/// The start of a table.
pub(super) struct Sample {
    pub separators: Vec<u8>,
    /// The header's names; none if there is no header.
    pub names: Vec<String>,
    /// The first rows of data; at least one.
    pub rows: Vec<Row>,
    /// The most fields that a row may have.
    pub width: usize,
    /// The line of the header, or else of the first row.
    pub line: u64,
}

fn has_number(row: &Row) -> bool {
    row.values().any(|text| is_numeric(text) && (!is_time(text) || text.parse::<f64>().is_ok()))
}

/// Whether a row below the header gives its columns' units.
fn is_units(row: &Row) -> bool {
    const UNITS: [&str; 10] = ["", "-", "s", "ms", "us", "ns", "count", "bytes", "hex", "pages"];
    let bracketed = |text: &str| text.starts_with(['(', '[']) && text.ends_with([')', ']']);
    row.fields.len() > 1
        && row.values().all(|text| bracketed(text) || UNITS.contains(&&*text.to_lowercase()))
}

/// The first separator that gives a known header, or cuts most rows into numbers or, where there
/// are few, into anything.
fn separators(cut: impl Fn(&[u8]) -> Vec<Row>) -> &'static [u8] {
    let samples = SEPARATORS.map(|separators| (separators, cut(separators)));
    let score = |(separators, rows): &(&[u8], Vec<Row>), test: fn(&Row) -> bool| {
        let is_cut = |row: &Row| {
            separators.len() > 1
                || row.fields.len() > 1
                || row.fields[0].end < row.text.len() && !row.text.contains('"')
        };
        rows.iter().filter(|row| is_cut(row) && test(row)).count()
    };
    let best = |test| samples.iter().map(|sample| score(sample, test)).max().unwrap_or(0);
    let numeric = samples.iter().any(|(_, rows)| most(rows[rows.len() / 2..].iter(), has_number));
    let test: fn(&Row) -> bool = if numeric { has_number } else { |_| true };
    let is_headed = |(separators, rows): &&(&[u8], Vec<Row>)| {
        let header = rows.first().filter(|row| separators.len() == 1 && row.fields.len() > 1);
        let is_even = |header: &Row| rows.iter().all(|row| row.fields.len() == header.fields.len());
        header.is_some_and(|row| is_even(row) && is_known(row.values(), &Flags::default()))
    };
    let found = samples.iter().find(is_headed);
    let found =
        found.or_else(|| samples.iter().find(|sample| score(sample, test) * 2 > best(test)));
    found.map_or(SEPARATORS[4], |(separators, _)| separators)
}

impl Sample {
    pub fn is_json(&self) -> bool {
        self.separators.is_empty()
    }

    pub fn new(head: &Head, is_json: bool, flags: &Flags) -> Result<Self> {
        let open = |separators: &[u8]| Rows::new(Box::new(Cursor::new(head.clone())), separators);
        let guess = || separators(|separators| open(separators).sample().0);
        let separators = if is_json { &[] } else { flags.separators().unwrap_or_else(|| guess()) };
        let mut source = open(separators);
        let (mut rows, end) = source.sample();
        let fail = || end.clone().err().unwrap_or_else(empty);
        let widths = || rows.iter().skip(rows.len() / 2).map(|row| row.fields.len());
        let width = widths().max_by_key(|width| widths().filter(|other| other == width).count());
        let widest = rows
            .iter()
            .map(|row| row.fields.len())
            .max()
            .filter(|_| flags.get("header") == Some("0"));
        let width = widest.or(width).ok_or_else(fail)?;
        let (names, first) = match flags.get("header").and_then(|line| line.parse().ok()) {
            _ if is_json => (source.names, 0),
            Some(0) => (Vec::new(), 0),
            Some(line) => {
                (names_at(head, line, separators)?, rows.partition_point(|row| row.line <= line))
            }
            None => {
                let (header, first) = find_header(&rows, width, separators.len() > 1, flags)?;
                let names = header.map(|row| row.values().map(String::from).collect());
                // NumPy writes its header as a comment.
                let names = names.or_else(|| {
                    let above = names_at(head, rows.get(first)?.line - 1, separators).ok()?;
                    let is_known = is_known(above.iter().map(String::as_str), flags);
                    (is_known && above.len() == width).then_some(above)
                });
                let units = names.is_some() && rows.get(first).is_some_and(is_units);
                (names.unwrap_or_default(), first + usize::from(units))
            }
        };
        let line =
            rows.get(first - usize::from(first > 0 && !names.is_empty())).map(|row| row.line);
        rows.drain(..first);
        let line = line.filter(|_| !rows.is_empty()).ok_or_else(fail)?;
        Ok(Self { separators: separators.into(), width: width.max(names.len()), names, rows, line })
    }
}

/// The fields of a line, even if it is a comment.
fn names_at(head: &Head, number: u64, separators: &[u8]) -> Result<Vec<String>> {
    let mut lines = Lines::new(Box::new(Cursor::new(head.clone())), MAX_LINE_BYTES);
    while let Some((line, text)) = lines.next()?.filter(|(line, _)| *line <= number) {
        if line == number {
            let mut row =
                Row { line, text: trim(&text).trim_start_matches('#').into(), fields: Vec::new() };
            Rows::new(Box::new(std::io::empty()), separators).split(&mut row)?;
            return Ok(row.values().map(String::from).collect());
        }
    }
    Err(at_line(number, "the table does not start here; pass another --header"))
}

/// Whether the names are a header that names the pages.
fn is_known<'a>(mut names: impl Iterator<Item = &'a str> + Clone, flags: &Flags) -> bool {
    let chosen = || flags.get("column").into_iter().flat_map(|list| list.split(',')).map(simplify);
    let is_key = |name: &str| {
        let is_usual = matches!(role(name), Role::Id | Role::Key | Role::Block | Role::Address);
        (is_usual && !name.contains(['/', ':'])) || chosen().any(|one| one == simplify(name))
    };
    !names.clone().any(is_numeric) && names.any(is_key)
}

/// The header, and the position of the first row of data.
fn find_header<'a>(
    rows: &'a [Row],
    width: usize,
    spaced: bool,
    flags: &Flags,
) -> Result<(Option<&'a Row>, usize)> {
    // With spaces for a separator, only its width tells a header from a title.
    let fits = |row: &Row| row.fields.len() == width || (!spaced && row.fields.len() > width);
    let starts_a_word = |row: &Row| row.get(0).starts_with(char::is_alphabetic);
    // `abc` is a title above `12`, but not above `1a0`.
    let lettered = rows.iter().filter(|row| row.values().any(is_bare_hex)).count() > 1;
    let is_prose = |row: &Row| match (row.fields.len(), row.get(0)) {
        (length, _) if length == width && lettered && row.values().any(is_bare_hex) => {
            row.values().any(|name| role(name) != Role::Unknown)
        }
        // `12x` and `#REF!` are mistakes to report.
        (1, only) if !starts_a_word(row) && !only.contains(' ') => {
            !only.contains(|c: char| c.is_numeric() || c == '#')
        }
        (length, _) => !has_number(row) || (length != width && starts_a_word(row)),
    };
    // pandas numbers the columns that have no names, and leaves its index's name empty.
    if rows[0].values().take(2).eq(["", "0"]) && rows.get(1).is_some_and(|row| row.get(0) == "0") {
        return Ok((Some(&rows[0]), 1));
    }
    let top = &rows[..rows.len().min(MAX_TITLE_LINES + 2)];
    // Details of an export, such as `Rows,100`, may stand above a header that names the pages.
    let mut above =
        top.iter().take_while(|row| is_prose(row) || (row.get(0).len() > 2 && starts_a_word(row)));
    let has_numbers =
        rows[rows.len() / 2..].iter().filter(|row| has_number(row)).count() * 4 >= rows.len();
    let is_text = !has_numbers || (width == 1 && flags.get("keys") == Some("text"));
    let known = above.position(|row| fits(row) && is_known(row.values(), flags));
    // Among keys that are words, `page` is a header only above all rows of the table's width.
    if let Some(at) = known.filter(|at| !is_text || !rows[..*at].iter().any(fits)) {
        return Ok((Some(&rows[at]), at + 1));
    } else if !is_text {
        let first = top.iter().position(|row| !is_prose(row)).unwrap_or(0);
        return Ok((rows[..first].last().filter(|row| fits(row)), first));
    }
    let is_words = |row: &Row| row.values().all(values::is_words);
    if is_words(&rows[0]) && (rows.len() == 1 || most(rows.iter().skip(1), |row| !is_words(row))) {
        let (line, text) = (rows[0].line, excerpt(&rows[0].text));
        return Err(at_line(
            line,
            format!("{text} may be a header or a request; pass --header {line} or --header 0"),
        ));
    }
    Ok((None, 0))
}
