//! [`Trace`]: a trace that has not been read, and the choice of its reader.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use um_core::{Error, ErrorKind, Result};

use super::flags::{Flags, Format, TABLE_FLAGS};
use super::lines::{Bytes, Lines, MAX_LINE_BYTES};
use super::requests::{Collector, Contents, Sink};
use super::table::Table;
use super::{binary, decode, klog, layouts};

/// A trace to replay, not yet read. Its format and compression are detected from its content.
#[must_use]
pub struct Trace {
    name: String,
    source: Source,
    flags: Flags,
}

enum Source {
    Bytes(Bytes),
    Pages(Vec<u64>),
}

impl Trace {
    /// Opens a trace file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.display().to_string();
        if path.is_dir() {
            return Err(Error::invalid(format!("{name} is a folder; name a trace file")));
        }
        let file = File::open(path).map_err(|cause| {
            Error::with_source(ErrorKind::InvalidInput, format!("cannot open {name}"), cause)
        })?;
        Ok(Self::from_reader(name, file))
    }

    /// A trace that arrives as a stream, such as standard input, or lies in memory (pass a
    /// [`Cursor`](std::io::Cursor)). Messages call it `name`.
    pub fn from_reader(name: impl Into<String>, reader: impl Read + Send + 'static) -> Self {
        Self { name: name.into(), source: Source::Bytes(Box::new(reader)), flags: Flags::default() }
    }

    /// A trace that reads these pages in order.
    pub fn from_pages(ids: impl IntoIterator<Item = u64>) -> Self {
        let source = Source::Pages(ids.into_iter().collect());
        Self { name: "the list of pages".into(), source, flags: Flags::default() }
    }

    /// Sets the format instead of detecting it.
    pub fn format(self, format: Format) -> Self {
        self.flag("format", format.name())
    }

    /// Picks the column or JSON key that holds the pages: a name, or a column's number from 1. Of
    /// several with commas between, the last holds the pages and the others say whose they are.
    pub fn column(self, column: impl Into<String>) -> Self {
        self.flag("column", column)
    }

    /// Takes the values for byte addresses instead of page ids.
    pub fn addresses(self) -> Self {
        self.flag("keys", "addresses")
    }

    /// Sets a flag of `um replay` that says how to read the trace, as a refusal names it but without
    /// the dashes: `flag("format", "msr")` or `flag("size", "6")`. The replay reports a bad one.
    pub fn flag(mut self, name: &str, value: impl Into<String>) -> Self {
        self.flags.0.insert(name.to_owned(), value.into());
        self
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Reads as much as it takes to know the format and the columns.
    pub(crate) fn identify(self) -> Result<Identified> {
        let Self { source, flags, .. } = self;
        flags.check()?;
        let bytes = match source {
            Source::Bytes(bytes) => bytes,
            Source::Pages(ids) => {
                refuse_columns(&flags)?;
                let read =
                    |out: &mut Collector<'_>| ids.into_iter().try_for_each(|id| out.push(id));
                return Ok(Reader::identified("a list", flags.addresses() == Some(true), read));
            }
        };
        let named = layouts::format(&flags)?;
        let (format, head, bytes) = decode::open(bytes, named)?;
        if matches!(format, Format::Text | Format::Csv | Format::JsonLines) {
            let table = Table::new(bytes, &head, format, flags)?;
            let how = format!("{} with {}", table.name, table.reading.said);
            let (addresses, page_bytes) =
                (table.reading.unit.is_some(), table.flags.bytes("page-size"));
            let body: Body = Box::new(|out| table.read(out));
            return Ok(Identified::Requests(Reader { addresses, page_bytes, how, body }));
        } else if named.is_none() && flags.get("format").is_some() {
            return Err(Error::invalid(format!(
                "it is {}, not a table; leave out --format",
                format.name()
            )));
        }
        refuse_columns(&flags)?;
        Ok(match format {
            Format::Um => Identified::Recording(bytes),
            Format::Launches => Identified::Launches(bytes),
            Format::UvmEval => Reader::identified(format.name(), true, |out| {
                klog::read(Lines::new(bytes, MAX_LINE_BYTES), out)
            }),
            _ => Reader::identified(format.name(), flags.addresses() == Some(true), move |out| {
                binary::read(bytes, &head, format, &flags, out)
            }),
        })
    }
}

fn refuse_columns(flags: &Flags) -> Result<()> {
    let flag = TABLE_FLAGS.iter().chain(&["unit"]).find(|flag| flags.get(flag).is_some());
    flag.map_or(Ok(()), |flag| {
        Err(Error::invalid(format!("this format has no columns; leave out --{flag}")))
    })
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("name", &self.name).finish_non_exhaustive()
    }
}

pub(crate) enum Identified {
    /// The decompressed bytes of a recording.
    Recording(Bytes),
    /// The text of a program's launches.
    Launches(Bytes),
    Requests(Reader),
}

type Body = Box<dyn FnOnce(&mut Collector<'_>) -> Result<()>>;

/// A trace of page requests, positioned at its first.
pub(crate) struct Reader {
    /// Whether its values are addresses.
    pub addresses: bool,
    /// The page size that its layout is studied with, if it has one.
    pub page_bytes: Option<u64>,
    how: String,
    body: Body,
}

impl Reader {
    fn identified(
        name: &str,
        addresses: bool,
        body: impl FnOnce(&mut Collector<'_>) -> Result<()> + 'static,
    ) -> Identified {
        let how = format!("{name} ({})", if addresses { "addresses" } else { "page ids" });
        Identified::Requests(Self { addresses, page_bytes: None, how, body: Box::new(body) })
    }

    /// Gives every request to `sink`, a block at a time.
    pub fn read(self, page_bytes: u64, sink: Sink<'_>) -> Result<Contents> {
        let mut out = Collector::new(if self.addresses { page_bytes.ilog2() } else { 0 }, sink)?;
        (self.body)(&mut out)?;
        out.finish(&self.how)
    }
}
