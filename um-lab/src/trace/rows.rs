//! Cuts text into rows of fields: at separators, or by the keys of JSON objects.

use std::collections::BTreeMap;
use std::ops::Range;

use csv_core::{ReadRecordResult, ReaderBuilder};
use serde_json::value::RawValue;
use um_core::Result;

use super::flags::simplify;
use super::lines::{
    Bytes, Lines, MAX_LINE_BYTES, at_line, excerpt, is_comment, is_idle, too_long, trim,
};

/// The longest JSON object. One may list thousands of ids.
const MAX_OBJECT_BYTES: usize = 1 << 20;
/// Keys past this many are not looked at.
const MAX_KEYS: usize = 256;
/// How many rows a table is judged by, its title and header among them.
const SAMPLE_ROWS: usize = 160;

#[derive(Clone, Default)]
pub(super) struct Row {
    /// The line where it starts.
    pub line: u64,
    pub text: String,
    /// The places in the text, without empty fields at the end.
    pub fields: Vec<Range<usize>>,
}

impl Row {
    /// A field without the spaces and quotes around it. One that is missing is empty.
    pub fn get(&self, at: usize) -> &str {
        let text = self.fields.get(at).map_or("", |field| trim(&self.text[field.clone()]));
        let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        inside('"').or_else(|| inside('\'')).map_or(text, trim)
    }

    pub fn values(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.fields.len()).map(|at| self.get(at))
    }

    fn append(&mut self, value: &str) -> Range<usize> {
        self.text.push_str(value);
        self.text.len() - value.len()..self.text.len()
    }
}

pub(super) struct Rows {
    pub lines: Lines,
    /// The bytes that end a field; none for JSON. With a space among them, a run of them is one.
    pub separators: Vec<u8>,
    /// The keys of the JSON objects, in the order of their fields.
    pub names: Vec<String>,
    /// How many lines were blank or comments, and how many went on inside quotes.
    pub idle: u64,
    pub quoted: u64,
    /// JSON that has been read but not parsed, from an offset on.
    pending: (String, usize),
    csv: Option<(csv_core::Reader, Vec<u8>, Vec<usize>)>,
}

impl Rows {
    pub fn new(bytes: Bytes, separators: &[u8]) -> Self {
        let limit = if separators.is_empty() { MAX_OBJECT_BYTES } else { MAX_LINE_BYTES };
        let (lines, separators) = (Lines::new(bytes, limit), separators.to_vec());
        let (names, idle, quoted, pending, csv) = Default::default();
        Self { lines, separators, names, idle, quoted, pending, csv }
    }

    /// The first rows, and the error that ended them early. Reading them all will meet it again.
    pub fn sample(&mut self) -> (Vec<Row>, Result<bool>) {
        let (mut rows, mut row) = (Vec::new(), Row::default());
        loop {
            match self.next(&mut row) {
                Ok(true) if rows.len() < SAMPLE_ROWS => rows.push(row.clone()),
                end => return (rows, end),
            }
        }
    }

    /// Fills `row`. Returns false at the end.
    pub fn next(&mut self, row: &mut Row) -> Result<bool> {
        row.text.clear();
        row.fields.clear();
        if self.separators.is_empty() {
            return self.next_object(row);
        }
        while let Some((number, line)) = self.lines.next()? {
            if !is_idle(trim(&line)) {
                row.line = number;
                line.trim_start_matches('\u{feff}').clone_into(&mut row.text);
                self.split(row)?;
            }
            if !row.fields.is_empty() {
                return Ok(true);
            }
            self.idle += 1;
        }
        Ok(false)
    }

    pub fn split(&mut self, row: &mut Row) -> Result<()> {
        let spaced = self.separators.contains(&b' ');
        let is_comment = |at| row.text[..at].ends_with([' ', '\t']) && is_comment(&row.text[at..]);
        let mut marks = memchr::memchr2_iter(b'"', b'#', row.text.as_bytes());
        match marks.find(|at| row.text[*at..].starts_with('"') || (spaced && is_comment(*at))) {
            Some(at) if row.text[at..].starts_with('"') && self.separators != b"\n" => {
                self.unquote(row)?
            }
            found => {
                let end = found.filter(|_| spaced).unwrap_or(row.text.len());
                let mut start = 0;
                for field in row.text.as_bytes()[..end].split(|byte| self.separators.contains(byte))
                {
                    row.fields.extend(
                        (!spaced || !field.is_empty()).then_some(start..start + field.len()),
                    );
                    start += field.len() + 1;
                }
            }
        }
        while row.fields.len().checked_sub(1).is_some_and(|last| row.get(last).is_empty()) {
            row.fields.pop();
        }
        Ok(())
    }

    /// Splits a row with quotes, which may go on in the next lines.
    fn unquote(&mut self, row: &mut Row) -> Result<()> {
        let (csv, bytes, ends) = self.csv.get_or_insert_with(|| {
            let csv = ReaderBuilder::new().delimiter(self.separators[0]).build();
            (csv, vec![0; 4 * MAX_LINE_BYTES], vec![0; 2 * MAX_LINE_BYTES])
        });
        let separator = char::from(self.separators[0]).to_string();
        let unclosed = || {
            at_line(
                row.line,
                "a quote opens here and is not closed; close it, or pass --separator none",
            )
        };
        // People write `a, "b"` and `a  "b"`, where CSV has `a,"b"` and `a "b"`.
        let mut text = match separator.as_str() {
            " " => Vec::from_iter(row.text.split_whitespace()).join(" "),
            _ => row
                .text
                .trim_start_matches(' ')
                .replace(&format!("{separator} \""), &format!("{separator}\"")),
        };
        let (mut length, mut count) = (0, 0);
        loop {
            text.push('\n');
            let (result, _, wrote, ended) =
                csv.read_record(text.as_bytes(), &mut bytes[length..], &mut ends[count..]);
            (length, count) = (length + wrote, count + ended);
            match result {
                ReadRecordResult::Record => break,
                ReadRecordResult::InputEmpty if length <= MAX_LINE_BYTES => self.quoted += 1,
                _ => return Err(unclosed()),
            }
            text = self.lines.next()?.ok_or_else(unclosed)?.1.into_owned();
        }
        let mut start = 0;
        for end in &ends[..count] {
            let field = row.append(&String::from_utf8_lossy(&bytes[start..*end]));
            row.fields.push(field);
            start = *end;
        }
        Ok(())
    }

    /// Objects may be indented over many lines, and may stand in an array.
    fn next_object(&mut self, row: &mut Row) -> Result<bool> {
        let (text, at) = &mut self.pending;
        row.line = self.lines.number;
        let (value, length) = loop {
            let mut rest = text[*at..].trim_start_matches([',', ']', ' ']);
            if let Some(inside) = rest.strip_prefix('[').map(str::trim_start) {
                rest = if inside.is_empty() || inside.starts_with('{') { inside } else { rest };
            }
            *at = text.len() - rest.len();
            let mut values = serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>();
            let problem = |what| {
                let advice = "write one object a line, like {\"page\": 7}";
                at_line(row.line, format!("{} is {what} JSON; {advice}", excerpt(rest)))
            };
            let truncated = match values.next() {
                Some(Ok(value)) => break (value, values.byte_offset()),
                Some(Err(cause)) if !cause.is_eof() => return Err(problem("malformed")),
                found => found.map(|_| problem("truncated")),
            };
            text.drain(..std::mem::take(at));
            // Only a line that ends an object or array is worth another try.
            let before = text.len();
            while let Some((number, line)) = self.lines.next()? {
                let line = trim(&line);
                if is_idle(line) {
                    self.idle += 1;
                    continue;
                }
                row.line = if text.is_empty() { number } else { row.line };
                text.extend([line, " "]);
                if text.len() > MAX_OBJECT_BYTES + 1 {
                    return Err(too_long(row.line, MAX_OBJECT_BYTES));
                } else if before == 0
                    || (line.contains(['}', ']']) && text.len() > before + before / 64)
                {
                    break;
                }
            }
            if text.len() == before {
                return truncated.map_or(Ok(false), Err);
            }
        };
        *at += length;
        let object: BTreeMap<String, &RawValue> =
            serde_json::from_str(value.get()).unwrap_or_else(|_| {
                [(if value.get().starts_with('[') { "list" } else { "page" }.into(), value)].into()
            });
        for (key, raw) in &object {
            let respelled =
                |name: &String| !object.contains_key(name) && simplify(name) == simplify(key);
            let place = self.names.iter().position(|name| name == key);
            let place = place.or_else(|| self.names.iter().position(respelled));
            let place = place.unwrap_or(self.names.len());
            if place == self.names.len() && place < MAX_KEYS {
                self.names.push(key.clone());
            }
            row.fields.resize(row.fields.len().max(place + 1), 0..0);
            row.fields[place] = row.append(&json_text(raw.get()));
        }
        Ok(true)
    }
}

/// A JSON value as a table would hold it. A number keeps its digits, however many.
pub(super) fn json_text(raw: &str) -> std::borrow::Cow<'_, str> {
    match raw.as_bytes() {
        b"null" => "".into(),
        [b'"', ..] => serde_json::from_str::<String>(raw).map_or(raw.into(), Into::into),
        _ => raw.into(),
    }
}
