//! JSON Lines: an object for each request, whose keys are found as a table's columns are.
//!
//! An array of such objects is read too, as long as no line is over the limit.

use serde_json::{Map, Value};
use um_core::Result;

use super::columns::{Choice, Columns, simplify};
use super::empty;
use super::lines::{Lines, MAX_LINE_BYTES, at_line, excerpt, is_idle, trim};
use super::requests::Collector;

const SAMPLE_OBJECTS: usize = 64;

type Object = Map<String, Value>;

pub(super) struct Reader {
    objects: Objects,
    sample: Vec<(u64, Object)>,
    names: Vec<String>,
    columns: Columns,
}

impl Reader {
    pub fn new(lines: Lines, choice: &Choice) -> Result<Self> {
        let mut objects = Objects { lines, pending: Vec::new().into_iter(), line: 0 };
        let mut sample = Vec::new();
        while sample.len() < SAMPLE_OBJECTS
            && let Some(object) = objects.next()?
        {
            sample.push(object);
        }
        let (line, first) = sample.first().ok_or_else(empty)?;
        if choice
            .column
            .as_ref()
            .is_some_and(|key| key.parse::<u64>().is_ok() && !first.contains_key(key))
        {
            return Err(at_line(*line, "JSON keys have no order; pass --column with a key's name"));
        }
        let names: Vec<String> = first.keys().cloned().collect();
        let row = |object| names.iter().map(|name| text(object, name)).collect();
        let rows: Vec<Vec<String>> = sample.iter().map(|(_, object)| row(object)).collect();
        let columns = Columns::find(&names, &rows, choice, *line)?;
        Ok(Self { objects, sample, names, columns })
    }

    pub fn addresses(&self) -> bool {
        self.columns.addresses
    }

    pub fn read(self, out: &mut Collector<'_>) -> Result<()> {
        let Self { mut objects, sample, names, mut columns } = self;
        columns.warn(out);
        let mut row = vec![String::new(); names.len()];
        for object in
            sample.into_iter().map(Ok).chain(std::iter::from_fn(|| objects.next().transpose()))
        {
            let (line, object) = object?;
            for at in [Some(columns.key), columns.size, columns.access].into_iter().flatten() {
                row[at] = text(&object, &names[at]);
            }
            columns.push(line, |at| &row[at], out)?;
        }
        Ok(())
    }
}

/// A key's value as a table would hold it.
fn text(object: &Object, name: &str) -> String {
    let respelled = || object.iter().find(|(key, _)| simplify(key) == simplify(name));
    match object.get(name).or_else(|| respelled().map(|(_, value)| value)) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => trim(text).to_owned(),
        // Past 2^53 a number with a point has lost its last digits.
        Some(Value::Number(n)) if n.is_f64() && n.as_f64() >= Some(2f64.powi(53)) => {
            format!("{:e}", n.as_f64().unwrap_or_default())
        }
        Some(other) => other.to_string(),
    }
}

struct Objects {
    lines: Lines,
    /// The rest of an array that stood on `line`.
    pending: std::vec::IntoIter<Value>,
    line: u64,
}

impl Objects {
    fn next(&mut self) -> Result<Option<(u64, Object)>> {
        loop {
            let value = match self.pending.next() {
                Some(value) => value,
                None => match self.value()? {
                    Some(Value::Array(values)) => {
                        self.pending = values.into_iter();
                        continue;
                    }
                    Some(value) => value,
                    None => return Ok(None),
                },
            };
            let object = match value {
                Value::Object(object) => object,
                bare => Object::from_iter([("page".to_owned(), bare)]),
            };
            return Ok(Some((self.line, object)));
        }
    }

    /// The next value. One whose first line is a lone `{` is indented, and ends at its match.
    fn value(&mut self) -> Result<Option<Value>> {
        let mut text = String::new();
        let mut depth = 0usize;
        while let Some((number, line)) = self.lines.next()? {
            let line = String::from_utf8_lossy(line);
            let line = trim(&line);
            if is_idle(line) || (text.is_empty() && matches!(line, "[" | "]")) {
                continue;
            }
            if text.is_empty() {
                self.line = number;
            }
            text.push_str(line);
            if depth > 0 || line == "{" {
                depth += usize::from(line.ends_with('{'));
                depth -= usize::from(line.starts_with('}'));
            }
            if depth == 0 || text.len() > MAX_LINE_BYTES {
                break;
            }
        }
        if text.is_empty() {
            return Ok(None);
        }
        serde_json::from_str(text.trim_end_matches(',')).map(Some).map_err(|cause| {
            let fault = if cause.is_eof() { "truncated" } else { "malformed" };
            at_line(
                self.line,
                format!(
                    "{} is {fault} JSON; write one object a line, like {{\"page\": 7}}",
                    excerpt(&text)
                ),
            )
        })
    }
}
