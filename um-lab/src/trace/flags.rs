//! What a user says about a trace: its format, and the flags that name its columns.

use std::collections::BTreeMap;
use std::str::FromStr;

use um_core::{Error, Result, parse_size};

/// The kind of a trace file. Any of them may also be compressed with gzip, zstd or xz.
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
    /// A kernel log of GPU faults, as uvm-eval's driver writes it.
    UvmEval,
    /// A NumPy array of integers.
    Npy,
    /// Little-endian integers of 32 bits, with no header.
    U32,
    /// Little-endian integers of 64 bits, with no header.
    U64,
    /// A program's allocations, frees and timed launches, as text.
    Launches,
}

/// Each format's name, and what else it answers to.
const FORMATS: &[(Format, &str, &str)] = &[
    (Format::Um, "um", ""),
    (Format::Launches, "launches", ""),
    (Format::Text, "text", "txt ids trc"),
    (Format::Csv, "csv", "tsv"),
    (Format::JsonLines, "jsonl", "jsonlines ndjson json"),
    (Format::OracleGeneral, "oracleGeneral", "oracle"),
    (Format::UvmEval, "uvm-eval", "klog dmesg"),
    (Format::Npy, "npy", ""),
    (Format::U32, "u32", "uint32 i32 int32"),
    (Format::U64, "u64", "uint64 i64 int64"),
];

impl Format {
    pub(super) fn name(self) -> &'static str {
        FORMATS.iter().find(|(format, ..)| *format == self).map_or("", |(_, name, _)| name)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fits = |name: &str| simplify(name) == simplify(text);
        let found = FORMATS.iter().find(|row| fits(row.1) || row.2.split_whitespace().any(fits));
        found.map(|(format, ..)| *format).ok_or_else(|| {
            let names = FORMATS.iter().map(|row| row.1).collect::<Vec<_>>().join(", ");
            Error::invalid(format!("unknown trace format {text:?}; choose one of {names}"))
        })
    }
}

/// A name without its letter case, spaces and punctuation.
pub(super) fn simplify(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The flags that only a table takes, and those that say what any format's values are.
pub(super) const TABLE_FLAGS: [&str; 10] =
    ["column", "base", "size", "size-unit", "count", "repeat", "op", "ops", "header", "separator"];
const OTHER_FLAGS: [&str; 4] = ["format", "keys", "unit", "ignore"];

/// The value of each flag that is set, by its name without the dashes.
#[derive(Clone, Default)]
pub(super) struct Flags(pub BTreeMap<String, String>);

impl Flags {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Checks all that can be checked without the trace.
    pub fn check(&self) -> Result<()> {
        for (name, value) in &self.0 {
            let (is_valid, wanted) = match name.as_str() {
                "keys" => {
                    (matches!(&**value, "ids" | "addresses" | "text"), "ids, addresses or text")
                }
                "base" => (matches!(&**value, "10" | "16"), "10 or 16"),
                "unit" | "size-unit" => (self.bytes(name).is_some(), "a size such as 512 or 4KiB"),
                "header" => (value.parse::<u64>().is_ok(), "a line's number, or 0 for none"),
                "separator" => (self.separators().is_some(), "a character, tab, space or none"),
                name if TABLE_FLAGS.contains(&name) || OTHER_FLAGS.contains(&name) => continue,
                _ => return Err(Error::invalid(format!("a trace has no flag {name:?}"))),
            };
            if !is_valid {
                return Err(Error::invalid(format!("--{name} takes {wanted}, not {value:?}")));
            }
        }
        Ok(())
    }

    pub fn bytes(&self, name: &str) -> Option<u64> {
        parse_size(self.get(name)?).ok().filter(|bytes| *bytes > 0)
    }

    /// Whether the keys are places in bytes, or in units of some bytes, if the flags say.
    pub fn addresses(&self) -> Option<bool> {
        self.get("unit").map(|_| true).or(self.get("keys").map(|keys| keys == "addresses"))
    }

    /// The bytes that end a field.
    pub fn separators(&self) -> Option<&[u8]> {
        match self.get("separator")?.as_bytes() {
            b"tab" | b"\\t" => Some(b"\t"),
            b"space" | b" " => Some(b" \t"),
            b"space,comma" => Some(b" \t,"),
            b"none" => Some(b"\n"),
            one @ [byte] if *byte != b'"' => Some(one),
            _ => None,
        }
    }
}
