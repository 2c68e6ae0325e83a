//! The one reader of tables: text, CSV, TSV, JSON Lines and the published layouts.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::value::RawValue;
use um_core::{Error, Result, parse_size};

use super::column::{Role, Spelling, role};
use super::decode::Head;
use super::flags::{Flags, Format};
use super::header::Sample;
use super::layouts;
use super::lines::{Bytes, at_line, excerpt};
use super::reading::Reading;
use super::requests::{Collector, MAX_REQUEST_PAGES, Op};
use super::rows::{Row, Rows, json_text};
use super::values::{self, is_bare_hex, number};

pub(super) struct Table {
    rows: Rows,
    sample: Sample,
    pub reading: Reading,
    /// The name of its format or layout, and all of its flags.
    pub name: &'static str,
    pub flags: Flags,
    /// The end of a refusal, if a published layout might fit.
    hint: String,
    /// A number for each owner of pages and each text key, in the order of their first use.
    numbered: HashMap<String, u64>,
    scratch: String,
}

/// What a row does to each of its keys.
#[derive(Clone, Copy)]
struct Use {
    op: Op,
    length: u64,
    repeats: u64,
}

impl Table {
    pub fn new(bytes: Bytes, head: &Head, format: Format, mut flags: Flags) -> Result<Self> {
        let mut sample = Sample::new(head, format == Format::JsonLines, &flags)?;
        let mut name = if sample.width == 1 && !sample.is_json() { "text" } else { format.name() };
        let mut hint = String::new();
        match layouts::choose(&sample, &flags) {
            Some((layout, true)) => {
                (name, flags) = (layout.name, layout.under(&flags));
                if flags.separators().is_some() && sample.names.is_empty() {
                    sample = Sample::new(head, sample.is_json(), &flags)?;
                }
                layout.name_columns(&mut sample);
            }
            Some((layout, false)) => {
                hint = format!("; or pass --format {} if it is {}", layout.name, layout.columns);
            }
            None => {}
        }
        let reading = Reading::new(&sample, &flags);
        let reading = reading.map_err(|problem| at_line(sample.line, problem + &hint))?;
        let mut rows = Rows::new(bytes, &sample.separators);
        rows.names.clone_from(&sample.names);
        let (numbered, scratch) = Default::default();
        Ok(Self { rows, sample, reading, name, flags, hint, numbered, scratch })
    }

    pub fn read(mut self, out: &mut Collector<'_>) -> Result<()> {
        out.warnings.append(&mut self.reading.warnings);
        let Reading { key, spelling, unit, lists, length, repeat, op, .. } = self.reading;
        let (start, is_json) = (self.sample.rows[0].line, self.sample.is_json());
        let has_commas = self.flags.get("commas-in").is_some();
        let width = if has_commas { self.sample.names.len() } else { self.sample.width };
        let is_plain = (width, spelling, unit.unwrap_or(1)) == (1, Spelling::Decimal, 1)
            && !(lists || is_json || length.is_some() || repeat.or(op).is_some());
        // Joined files repeat their header. A lone word may be a key.
        let repeats_header = !is_json && (width > 1 || spelling != Spelling::Text);
        let mut row = Row::default();
        while self.rows.next(&mut row)? {
            if row.line < start || (repeats_header && row.values().eq(&self.sample.names)) {
                out.skip("of title or header", 1);
                continue;
            }
            let (count, extra) = (row.fields.len(), row.fields.len().saturating_sub(width));
            if has_commas && extra > 0 {
                row.fields[key].end = row.fields[key + extra].end;
                row.fields.drain(key + 1..=key + extra);
            } else if extra > 0 && !is_json {
                let advice = "; correct it, or pass --separator, or --header 0 for uneven rows";
                let problem = format!(
                    "{} has {count} fields where the table has {width}",
                    excerpt(&row.text)
                );
                return Err(at_line(row.line, problem + advice));
            }
            self.push(&row, out)?;
            while is_plain && let Some(value) = self.rows.lines.next_decimal() {
                out.push(value)?;
            }
        }
        let late = self.rows.names.iter().skip(self.sample.names.len());
        out.warnings.extend(late.filter(|name| role(name) != Role::Unknown).map(|name| {
            format!("the key {} is in none of the first objects, so it is left out", excerpt(name))
        }));
        out.skip("blank or comment", self.rows.idle);
        out.skip("inside quotes", self.rows.quoted);
        Ok(())
    }

    fn push(&mut self, row: &Row, out: &mut Collector<'_>) -> Result<()> {
        let Reading { key, unit, length, repeat, op, ref ops, lists, .. } = self.reading;
        let op = op.map(|at| row.get(at)).map_or(Ok(Op::Read), |word| {
            let given = |word| Some(ops.iter().find(|op| op.0.eq_ignore_ascii_case(word))?.1);
            let form = "r or w, or pass --ops with pairs like 0=read,1=write,2=delete,*=skip";
            let op = given(word).or_else(|| values::op(word)).or_else(|| given("*"));
            op.ok_or_else(|| wrong(row, word, "operation", form))
        })?;
        if op == Op::Skip {
            out.skip("of other operations", 1);
            return Ok(());
        }
        let length = length.map_or(Ok(unit.unwrap_or(1)), |(at, unit)| {
            let text = row.get(at);
            let with_unit =
                || parse_size(text).ok().filter(|_| text.ends_with(char::is_alphabetic));
            let length = number(text).map(|count| count.saturating_mul(unit)).or_else(with_unit);
            length.ok_or_else(|| {
                wrong(row, text, "size", "a whole number, or pass another --size or --count")
            })
        })?;
        let repeats = repeat.map(|at| row.get(at)).map_or(Ok(1), |text| {
            number(text).ok_or_else(|| wrong(row, text, "count", "a whole number for --repeat"))
        })?;
        let text = row.get(key);
        let list = lists.then(|| serde_json::from_str::<Vec<&RawValue>>(text)).transpose();
        let list = list.map_err(|_| wrong(row, text, "list", "it like [1, 2, 3]"))?;
        if length == 0 || repeats == 0 || list.as_ref().is_some_and(Vec::is_empty) {
            out.skip("of size 0", 1);
            return Ok(());
        } else if op == Op::Delete {
            out.skip("deleting", 1);
        }
        let repeats = if op == Op::Delete { 1 } else { repeats };
        let mut push = |text: &str| self.push_key(row, text, Use { op, length, repeats }, out);
        match list {
            Some(list) => list.iter().try_for_each(|item| push(&json_text(item.get()))),
            None => push(text),
        }
    }

    fn push_key(&mut self, row: &Row, text: &str, how: Use, out: &mut Collector<'_>) -> Result<()> {
        let Reading { spelling, unit, lists, .. } = self.reading;
        let hex = || u64::from_str_radix(text, 16).ok();
        let value = match spelling {
            Spelling::Hex => hex().or_else(|| number(text)),
            Spelling::Text if !lists => None,
            _ => number(text),
        };
        let is_missing = matches!(text, "" | "#N/A" | "#REF!" | "#VALUE!");
        let is_text = spelling == Spelling::Text && value.is_none() && !is_missing;
        let start = value.and_then(|value| value.checked_mul(unit.unwrap_or(1)));
        let start = start.or(is_text.then_some(0)).ok_or_else(|| {
            let flag =
                if is_bare_hex(text) && hex().is_some() { "--base 16" } else { "--keys text" };
            let form = format!(
                "a whole number from 0 to 2^64 - 1, in decimal or as 0x hex, or pass {flag}"
            );
            wrong(row, text, if unit.is_some() { "address" } else { "page id" }, &form)
        })?;
        let refuse = |problem: String| at_line(row.line, problem);
        let pages = out.pages(start, how.length).map_err(refuse)?;
        if how.repeats.saturating_mul(pages.end() - pages.start() + 1) > MAX_REQUEST_PAGES {
            return Err(refuse(format!(
                "--repeat passes the limit of {MAX_REQUEST_PAGES} pages here"
            )));
        }
        let fits = |units: u64| {
            out.pages(start, units.saturating_mul(unit.unwrap_or(1))) == Ok(pages.clone())
        };
        self.reading
            .omitted
            .check_lengths(row, fits)
            .map_err(|problem| refuse(problem + &self.hint))?;
        // A page that is deleted in part lives on.
        let (shift, last) = (out.shift, start + (how.length - 1));
        let is_whole =
            |page: u64| start <= page << shift && (page << shift) + ((1 << shift) - 1) <= last;
        for page in (0..how.repeats).flat_map(|_| pages.clone()) {
            let id = self.id(row, is_text.then_some(text), page);
            self.reading.omitted.check_owner(row, id).map_err(refuse)?;
            if how.op != Op::Delete || is_whole(page) {
                out.push_page(id, how.op)?;
            }
        }
        Ok(())
    }

    /// An id for the page that no other key has. An owner's pages stay neighbours, for prefetchers,
    /// and text keys lie scattered.
    fn id(&mut self, row: &Row, text: Option<&str>, page: u64) -> u64 {
        if self.reading.owners.is_empty() && text.is_none() {
            return page;
        }
        let (name, next) = (&mut self.scratch, self.numbered.len() as u64);
        name.clear();
        name.extend(self.reading.owners.iter().flat_map(|at| [row.get(*at), "\0"]));
        // An owner has a number for each stretch of 2^32 pages that it uses.
        match text {
            Some(text) => name.extend(["\0", text]),
            None => _ = write!(name, "{}", page >> 32),
        }
        let known = self.numbered.get(name).copied();
        let number = known.unwrap_or_else(|| *self.numbered.entry(name.clone()).or_insert(next));
        match text {
            Some(_) => number.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 63,
            None => number << 32 | page & 0xffff_ffff,
        }
    }
}

fn wrong(row: &Row, text: &str, what: &str, form: &str) -> Error {
    match text {
        "" => at_line(row.line, format!("the {what} is missing; fill it in, or remove the line")),
        _ => at_line(row.line, format!("{} is not a valid {what}; write {form}", excerpt(text))),
    }
}
