//! The one reader of tables: text, CSV, TSV, JSON Lines and the published layouts.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::value::RawValue;
use um_core::{Error, Result, parse_size};

use super::columns::{Columns, Spelling};
use super::decode::Head;
use super::flags::{Flags, Format};
use super::header::Sample;
use super::layouts::{LAYOUTS, Layout};
use super::lines::{Bytes, at_line, excerpt};
use super::requests::{Collector, MAX_REQUEST_PAGES, Op};
use super::rows::{Row, Rows, json_text};
use super::values::{self, Role, is_bare_hex, number};

pub(super) struct Table {
    rows: Rows,
    sample: Sample,
    pub columns: Columns,
    /// The name of its format or layout, and all of its flags.
    pub name: &'static str,
    pub flags: Flags,
    /// A layout that it fits, to add to a refusal.
    hint: String,
    /// A number for each owner of pages and each text key, in the order of their first use.
    numbered: HashMap<String, u64>,
    /// Whose each page would be, by the columns of owners that were left out.
    owned: HashMap<u64, u64>,
    scratch: String,
}

impl Table {
    pub fn new(
        bytes: Bytes,
        head: &Head,
        format: Format,
        mut flags: Flags,
        named: Option<&str>,
    ) -> Result<Self> {
        let is_json = format == Format::JsonLines;
        let mut sample = Sample::new(head, is_json, &flags)?;
        let fits = |layout: &&Layout| layout.fits(&sample.names, &sample.rows);
        let mut choices =
            LAYOUTS.iter().filter(|layout| named.is_none_or(|name| name == layout.name));
        let fitting = choices.clone().find(fits).filter(|_| named.is_some() || sample.width > 1);
        let layout = match named {
            Some(_) => fitting.or(choices.next()),
            None => fitting.filter(|layout| layout.is_meant(&sample.names, &sample.rows, &flags)),
        };
        let hint = fitting.filter(|_| layout.is_none());
        let hint = hint.map_or(String::new(), |Layout { name, columns, .. }| {
            format!("; or pass --format {name} if its columns are {columns}")
        });
        if let Some(layout) = layout {
            flags.0.retain(|flag, _| named.is_some() || flag != "column");
            let separators = flags.separators().is_none();
            flags = layout.under(&flags);
            if separators && flags.separators().is_some() && sample.names.is_empty() {
                sample = Sample::new(head, is_json, &flags)?;
            }
            if sample.names.is_empty() || !(is_json || layout.fits(&sample.names, &[])) {
                sample.names = layout.columns.split(',').map(String::from).collect();
            }
            if flags.get("commas-in").is_some() || sample.width < sample.names.len() {
                sample.width = sample.names.len();
            }
        }
        let columns = Columns::new(&sample, &flags)
            .map_err(|error| Error::invalid(format!("{error}{hint}")))?;
        let mut rows = Rows::new(bytes, &sample.separators);
        rows.names.clone_from(&sample.names);
        let name = layout
            .map_or(if sample.width == 1 && !is_json { "text" } else { format.name() }, |layout| {
                layout.name
            });
        let (numbered, owned, scratch) = Default::default();
        Ok(Self { rows, sample, columns, name, flags, hint, numbered, owned, scratch })
    }

    pub fn read(mut self, out: &mut Collector<'_>) -> Result<()> {
        out.warnings.append(&mut self.columns.warnings);
        let (start, width, is_json) =
            (self.sample.rows[0].line, self.sample.width, self.sample.separators.is_empty());
        let Columns { key, spelling, unit, lists, length, repeat, op, .. } = self.columns;
        let is_plain = width == 1
            && spelling == Spelling::Decimal
            && unit == 1
            && !lists
            && !is_json
            && length.is_none()
            && repeat.or(op).is_none();
        let has_commas = self.flags.get("commas-in").is_some();
        let mut row = Row::default();
        while self.rows.next(&mut row)? {
            // Joined files repeat their header.
            if row.line < start
                || (!is_json
                    && width + usize::from(spelling != Spelling::Text) > 1
                    && row.values().eq(&self.sample.names))
            {
                out.skip("of title or header", 1);
                continue;
            }
            match row.fields.len().saturating_sub(width) {
                extra if extra == 0 || is_json => {}
                extra if has_commas => {
                    row.fields[key].end = row.fields[key + extra].end;
                    row.fields.drain(key + 1..=key + extra);
                }
                _ => {
                    let (text, count) = (
                        excerpt(
                            &row.values()
                                .collect::<Vec<_>>()
                                .join(&char::from(self.sample.separators[0]).to_string()),
                        ),
                        row.fields.len(),
                    );
                    return Err(at_line(
                        row.line,
                        format!(
                            "{text} has {count} fields where the table has {width}; correct the line, or pass --separator or --header"
                        ),
                    ));
                }
            }
            self.push(&row, out)?;
            while is_plain && let Some(value) = self.rows.lines.next_decimal() {
                out.push(value)?;
            }
        }
        out.skip("blank or comment", self.rows.idle);
        out.skip("inside quotes", self.rows.quoted);
        Ok(())
    }

    fn push(&mut self, row: &Row, out: &mut Collector<'_>) -> Result<()> {
        let Columns { op, ref ops, length, repeat, key, .. } = self.columns;
        let op = op.map_or(Ok(Op::Read), |at| {
            let given = |word: &str| {
                ops.iter().find(|pair| pair.0.eq_ignore_ascii_case(word)).map(|pair| pair.1)
            };
            let word = row.get(at);
            let op = given(word).or_else(|| values::op(word)).or_else(|| given("*"));
            op.ok_or_else(|| {
                wrong(
                    row,
                    word,
                    "operation",
                    "r or w, or pass --ops with pairs like 0=read,1=write,2=delete,*=skip",
                )
            })
        })?;
        if op == Op::Skip {
            out.skip("of other operations", 1);
            return Ok(());
        }
        let length = length.map_or(Ok(1), |(at, unit)| {
            let text = row.get(at);
            let with_unit =
                || parse_size(text).ok().filter(|_| text.ends_with(char::is_alphabetic));
            let length = number(text).map(|count| count.saturating_mul(unit)).or_else(with_unit);
            length.ok_or_else(|| wrong(row, text, "size", "a whole number"))
        })?;
        let length = if self.columns.length.is_none() { self.columns.unit } else { length };
        let repeats = repeat.map_or(Ok(1), |at| {
            let repeats = number(row.get(at)).filter(|count| *count <= MAX_REQUEST_PAGES);
            repeats.ok_or_else(|| {
                wrong(
                    row,
                    row.get(at),
                    "repeat count",
                    &format!("a number up to {MAX_REQUEST_PAGES}"),
                )
            })
        })?;
        let text = row.get(key);
        let list =
            self.columns.lists.then(|| serde_json::from_str::<Vec<&RawValue>>(text)).transpose();
        let list = list.map_err(|_| wrong(row, text, "list", "it like [1, 2, 3]"))?;
        if length == 0 || repeats == 0 || list.as_ref().is_some_and(Vec::is_empty) {
            out.skip("of size 0", 1);
            return Ok(());
        } else if op == Op::Delete {
            out.skip("deleting", 1);
        }
        let repeats = if op == Op::Delete { 1 } else { repeats };
        match list {
            Some(list) => list.iter().try_for_each(|item| {
                self.push_key(row, &json_text(item.get()), length, repeats, op, out)
            }),
            None => self.push_key(row, text, length, repeats, op, out),
        }
    }

    fn push_key(
        &mut self,
        row: &Row,
        text: &str,
        length: u64,
        repeats: u64,
        op: Op,
        out: &mut Collector<'_>,
    ) -> Result<()> {
        let Columns { spelling, unit, addresses, lists, .. } = self.columns;
        let hex = || u64::from_str_radix(text, 16).ok();
        let value = match spelling {
            Spelling::Decimal => number(text),
            Spelling::Hex => hex().or_else(|| number(text)),
            Spelling::Text if lists => number(text),
            Spelling::Text => None,
        };
        let is_text = spelling == Spelling::Text
            && value.is_none()
            && !text.is_empty()
            && !matches!(text, "#N/A" | "#REF!" | "#VALUE!");
        let start = value
            .and_then(|value| value.checked_mul(unit))
            .or(is_text.then_some(0))
            .ok_or_else(|| {
                let flag =
                    if is_bare_hex(text) && hex().is_some() { "--base 16" } else { "--keys text" };
                let form = format!(
                    "a whole number from 0 to 2^64 - 1, in decimal or as 0x hex, or pass {flag}"
                );
                wrong(row, text, if addresses { "address" } else { "page id" }, &form)
            })?;
        let pages = out.pages(start, length).map_err(|problem| at_line(row.line, problem))?;
        if (pages.end() - pages.start() + 1) * repeats > MAX_REQUEST_PAGES {
            return Err(at_line(
                row.line,
                format!(
                    "its repeats pass the limit of {MAX_REQUEST_PAGES} pages; correct the count"
                ),
            ));
        }
        self.check_lengths(row, start, out)?;
        let shift = out.shift;
        // A page that is deleted in part lives on.
        let lives = |page: u64| {
            page << shift < start || (page << shift) + ((1 << shift) - 1) > start + (length - 1)
        };
        for page in (0..repeats)
            .flat_map(|_| pages.clone())
            .filter(|page| op != Op::Delete || !lives(*page))
        {
            let id = self.id(row, is_text.then_some(text), page);
            self.check_owners(row, id)?;
            out.push_page(id, op)?;
        }
        Ok(())
    }

    /// An id for the page that no other key has. An owner's pages stay neighbours, for prefetchers,
    /// and text keys lie scattered.
    fn id(&mut self, row: &Row, text: Option<&str>, page: u64) -> u64 {
        if self.columns.owners.is_empty() && text.is_none() {
            return page;
        }
        self.scratch.clear();
        self.scratch.extend(self.columns.owners.iter().flat_map(|at| [row.get(*at), "\0"]));
        // An owner has a number for each stretch of 2^32 pages that it uses.
        match text {
            Some(text) => self.scratch.extend(["\0", text]),
            None if page >> 32 > 0 => _ = write!(self.scratch, "{}", page >> 32),
            None => {}
        }
        let number = number_of(&mut self.numbered, &self.scratch);
        match text {
            Some(_) => number.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 63,
            None => number << 32 | page & 0xffff_ffff,
        }
    }

    fn check_lengths(&self, row: &Row, start: u64, out: &Collector<'_>) -> Result<()> {
        for &(at, role) in &self.columns.unused_lengths {
            let Some(value @ 2..) = number(row.get(at)) else { continue };
            let bytes = value.saturating_mul(self.columns.unit);
            if role == Role::Size && out.pages(start, bytes).is_ok_and(|pages| pages.count() == 1) {
                continue;
            }
            let (label, hint) = (&self.columns.labels[at], &self.hint);
            let (unit, sectors) = match self.columns.addresses {
                true => ("", format!("--size {label} --size-unit 512 if sectors of 512")),
                false => (
                    "--unit 512 ",
                    format!("--unit 512 --count {label} if the keys are sectors too"),
                ),
            };
            let count = if self.columns.addresses && self.columns.unit == 1 {
                String::new()
            } else {
                format!("--count {label} if it counts as the keys do, ")
            };
            return Err(at_line(
                row.line,
                format!(
                    "column {label} holds {value}, and as a size or count it would change the result; pass {count}{unit}--size {label} if it is bytes, {sectors}, --repeat {label} if it repeats the row, or --ignore {label}{hint}"
                ),
            ));
        }
        Ok(())
    }

    fn check_owners(&mut self, row: &Row, id: u64) -> Result<()> {
        let Columns { unused_owners, labels, owners, key, .. } = &self.columns;
        if unused_owners.is_empty() {
            return Ok(());
        }
        self.scratch.clear();
        self.scratch.extend(unused_owners.iter().flat_map(|at| ["\u{1}", row.get(*at)]));
        let owner = number_of(&mut self.numbered, &self.scratch);
        if *self.owned.entry(id).or_insert(owner) == owner {
            return Ok(());
        }
        let join = |columns: &[usize]| {
            columns.iter().map(|at| &*labels[*at]).collect::<Vec<_>>().join(",")
        };
        let (unused, all) =
            (join(unused_owners), join(&[unused_owners, owners, &[*key][..]].concat()));
        Err(at_line(
            row.line,
            format!(
                "this page came earlier with another value in column {unused}; pass --column {all} if those are different pages, or --ignore {unused} if they are one"
            ),
        ))
    }
}

fn number_of(numbered: &mut HashMap<String, u64>, name: &str) -> u64 {
    let next = numbered.len() as u64;
    numbered.get(name).copied().unwrap_or_else(|| *numbered.entry(name.to_owned()).or_insert(next))
}

fn wrong(row: &Row, text: &str, what: &str, form: &str) -> Error {
    match text {
        "" => at_line(row.line, format!("the {what} is missing; fill it in, or remove the line")),
        _ => at_line(row.line, format!("{} is not a valid {what}; write {form}", excerpt(text))),
    }
}
