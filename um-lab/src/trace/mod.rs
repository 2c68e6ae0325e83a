//! Traces: where their bytes come from, and how each format becomes page requests.
//!
//! A trace is read once, front to back, so a pipe serves as well as a file. Every reader streams:
//! its memory follows the distinct pages and never the length.

mod columns;
mod decode;
mod jsonl;
mod klog;
mod layout;
mod lines;
mod numbers;
mod oracle;
mod requests;
mod table;

use std::fmt;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::str::FromStr;

use um_core::{Error, ErrorKind, Result};

pub(crate) use requests::{MAX_PAGES, MAX_REQUEST_PAGES, Request, Sink, Word};

type Bytes = Box<dyn Read + Send>;

/// The layout of a trace file. Any of them may also be compressed with gzip or zstd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A recording made by um.
    Um,
    /// One value a line.
    Text,
    /// Columns separated by commas, semicolons, tabs, bars or spaces.
    Csv,
    /// One JSON object a line.
    JsonLines,
    /// libCacheSim's binary `oracleGeneral` records.
    OracleGeneral,
    /// A kernel log of GPU faults, as uvm-eval writes it.
    UvmEval,
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match columns::simplify(name).as_str() {
            "um" => Self::Um,
            "text" | "txt" | "ids" | "trc" => Self::Text,
            "csv" | "tsv" => Self::Csv,
            "jsonl" | "jsonlines" | "ndjson" | "json" => Self::JsonLines,
            "oraclegeneral" | "oracle" => Self::OracleGeneral,
            "uvmeval" | "klog" => Self::UvmEval,
            _ => {
                return Err(Error::invalid(format!(
                    "unknown trace format {name:?}; choose one of um, text, csv, tsv, jsonl, \
                     oracleGeneral, uvm-eval"
                )));
            }
        })
    }
}

/// A trace to replay, not yet read. Its format and compression are detected from its content.
#[must_use]
pub struct Trace {
    name: String,
    source: Source,
    format: Option<Format>,
    choice: columns::Choice,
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
    /// [`Cursor`]). Messages call it `name`.
    pub fn from_reader(name: impl Into<String>, reader: impl Read + Send + 'static) -> Self {
        Self::new(name.into(), Source::Bytes(Box::new(reader)))
    }

    /// A trace that reads these pages in order.
    pub fn from_pages(ids: impl IntoIterator<Item = u64>) -> Self {
        Self::new("the list of pages".into(), Source::Pages(ids.into_iter().collect()))
    }

    fn new(name: String, source: Source) -> Self {
        Self { name, source, format: None, choice: columns::Choice::default() }
    }

    /// Sets the format instead of detecting it.
    pub fn format(mut self, format: Format) -> Self {
        self.format = Some(format);
        self
    }

    /// Picks the column or JSON key that holds the pages: a name, or a column's number from 1.
    pub fn column(mut self, column: impl Into<String>) -> Self {
        self.choice.column = Some(column.into());
        self
    }

    /// Takes the values for byte addresses instead of page ids.
    pub fn addresses(mut self) -> Self {
        self.choice.addresses = true;
        self
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Reads as much as it takes to know the format and the columns.
    pub(crate) fn identify(self) -> Result<Identified> {
        let bytes = match self.source {
            Source::Bytes(bytes) => bytes,
            Source::Pages(ids) => {
                let addresses = self.choice.addresses;
                return Ok(Identified::Requests(Reader { addresses, body: Body::Pages(ids) }));
            }
        };
        let (format, bytes) = decode::open(bytes, self.format)?;
        if self.choice.column.is_some()
            && !matches!(format, Format::Text | Format::Csv | Format::JsonLines)
        {
            return Err(Error::invalid("this format has no columns to choose; leave out --column"));
        }
        let (addresses, body) = match format {
            Format::Um => return Ok(Identified::Recording(bytes)),
            Format::OracleGeneral => (self.choice.addresses, Body::Oracle(bytes)),
            Format::UvmEval => (true, Body::Klog(lines::Lines::new(bytes))),
            Format::JsonLines => {
                let reader = jsonl::Reader::new(lines::Lines::new(bytes), &self.choice)?;
                (reader.addresses(), Body::Json(Box::new(reader)))
            }
            Format::Text | Format::Csv => {
                let reader = table::Reader::new(lines::Lines::new(bytes), &self.choice)?;
                (reader.addresses(), Body::Table(Box::new(reader)))
            }
        };
        Ok(Identified::Requests(Reader { addresses, body }))
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("name", &self.name).finish_non_exhaustive()
    }
}

pub(crate) enum Identified {
    /// The decompressed bytes of a recording.
    Recording(Bytes),
    Requests(Reader),
}

/// A trace of page requests, positioned at its first.
pub(crate) struct Reader {
    /// Whether its values are addresses.
    pub addresses: bool,
    body: Body,
}

enum Body {
    Pages(Vec<u64>),
    Oracle(Bytes),
    Klog(lines::Lines),
    Json(Box<jsonl::Reader>),
    Table(Box<table::Reader>),
}

/// What reading a whole trace found.
pub(crate) struct Contents {
    pub requests: u64,
    /// The trace's own id of each page, by page number.
    pub ids: Vec<u64>,
    pub warnings: Vec<String>,
}

impl Reader {
    /// Gives every request to `sink`, a block at a time.
    pub fn read(self, page_bytes: u64, sink: Sink<'_>) -> Result<Contents> {
        let shift = if self.addresses { page_bytes.ilog2() } else { 0 };
        let mut out = requests::Collector::new(shift, sink)?;
        match self.body {
            Body::Pages(ids) => ids.into_iter().try_for_each(|id| out.push(id, false)),
            Body::Oracle(bytes) => oracle::read(bytes, self.addresses, &mut out),
            Body::Klog(lines) => klog::read(lines, &mut out),
            Body::Json(reader) => reader.read(&mut out),
            Body::Table(reader) => reader.read(&mut out),
        }?;
        out.finish()
    }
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

/// Puts `head` back in front of the rest of a stream.
fn rejoin(head: Vec<u8>, rest: Bytes) -> Bytes {
    Box::new(Cursor::new(head).chain(rest))
}
