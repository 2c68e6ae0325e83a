//! Text with one value a line, CSV and TSV. The first is a table of one column.

use std::ops::Range;

use um_core::Result;

use super::columns::{Choice, Columns};
use super::empty;
use super::layout::{Layout, ends_in_quotes, split, value};
use super::lines::{Lines, MAX_LINE_BYTES, at_line, excerpt, is_idle, trim};
use super::requests::Collector;

/// How many lines with content the layout is judged by.
const SAMPLE_LINES: usize = 128;

pub(super) struct Reader {
    lines: Lines,
    /// The sample's lines from the first row on, with their numbers.
    sample: Vec<(u64, String)>,
    rows: Rows,
}

impl Reader {
    pub fn new(mut lines: Lines, choice: &Choice) -> Result<Self> {
        let mut sample: Vec<(u64, String)> = Vec::new();
        let mut open = false;
        while sample.len() < SAMPLE_LINES
            && let Some((number, line)) = lines.next()?
        {
            let line = String::from_utf8_lossy(line).trim_start_matches('\u{feff}').to_owned();
            if let Some((begun, row)) = sample.last_mut().filter(|_| open) {
                row.extend([" ", &line]);
                if row.len() > MAX_LINE_BYTES {
                    return Err(unclosed(*begun));
                }
                open = !line.contains('"') || ends_in_quotes(row);
                continue;
            }
            open = !is_idle(trim(&line)) && ends_in_quotes(&line);
            // Of a run of comments only the last matters, as it may be the header.
            if is_idle(trim(&line)) {
                sample.pop_if(|(_, last)| is_idle(trim(last)));
            }
            sample.push((number, line));
        }
        let texts: Vec<&str> = sample.iter().map(|(_, line)| line.as_str()).collect();
        let Layout { separator, names, start, rows, width } = Layout::find(&texts, choice);
        let (line, _) = *sample.get(start).ok_or_else(empty)?;
        let line = if names.is_empty() { line } else { sample[start - 1].0 };
        let columns = Columns::find(&names, &rows, choice, line)?;
        sample.drain(..start);
        let rows = Rows { separator, names, width, columns, fields: Vec::new(), open: None };
        Ok(Self { lines, sample, rows })
    }

    pub fn addresses(&self) -> bool {
        self.rows.columns.addresses
    }

    pub fn read(self, out: &mut Collector<'_>) -> Result<()> {
        let Self { mut lines, sample, mut rows } = self;
        rows.columns.warn(out);
        for (number, line) in sample {
            rows.push(number, &line, out)?;
        }
        let plain = rows.width == 1 && !rows.columns.hex;
        while let Some((number, line)) = lines.next()? {
            match decimal(line).filter(|_| plain && rows.open.is_none()) {
                Some(value) => out.push(value, false)?,
                None => rows.push(number, &String::from_utf8_lossy(line), out)?,
            }
        }
        rows.open.map_or(Ok(()), |(number, _)| Err(unclosed(number)))
    }
}

/// The value of a line that holds digits alone, too few to overflow.
fn decimal(line: &[u8]) -> Option<u64> {
    let digit = |byte: &u8| Some(u64::from(byte.wrapping_sub(b'0'))).filter(|digit| *digit < 10);
    if !(1..20).contains(&line.len()) {
        return None;
    }
    line.iter().try_fold(0, |value, byte| Some(value * 10 + digit(byte)?))
}

fn unclosed(number: u64) -> um_core::Error {
    at_line(number, "a quote opens here and is not closed; close it or remove it")
}

struct Rows {
    separator: u8,
    names: Vec<String>,
    width: usize,
    columns: Columns,
    fields: Vec<Range<usize>>,
    /// A row whose quoted field goes on in the next line, and the line where it began.
    open: Option<(u64, String)>,
}

impl Rows {
    fn push(&mut self, number: u64, line: &str, out: &mut Collector<'_>) -> Result<()> {
        let Some((number, mut row)) = self.open.take() else {
            let line = line.trim_start_matches('\u{feff}');
            return if is_idle(trim(line)) { Ok(()) } else { self.push_row(number, line, out) };
        };
        row.extend([" ", line]);
        if row.len() > MAX_LINE_BYTES {
            return Err(unclosed(number));
        }
        if line.contains('"') {
            return self.push_row(number, &row, out);
        }
        self.open = Some((number, row));
        Ok(())
    }

    fn push_row(&mut self, number: u64, row: &str, out: &mut Collector<'_>) -> Result<()> {
        if !split(row, self.separator, &mut self.fields) {
            self.open = Some((number, row.to_owned()));
            return Ok(());
        }
        let values = || self.fields.iter().map(|field| value(row, field));
        // Joined files repeat their header.
        if self.fields.is_empty() || values().eq(self.names.iter().map(String::as_str)) {
            return Ok(());
        }
        if self.fields.len() > self.width {
            return Err(at_line(
                number,
                format!(
                    "{} has {} fields where the table has {}; correct or remove the line",
                    excerpt(row),
                    self.fields.len(),
                    self.width
                ),
            ));
        }
        self.columns.push(
            number,
            |at| self.fields.get(at).map_or("", |field| value(row, field)),
            out,
        )
    }
}
