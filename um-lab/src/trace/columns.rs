//! What the columns of a table, or the keys of a JSON object, mean, and how their values are read.

use um_core::{Error, Result, parse_size};

use super::lines::{at_line, excerpt};
use super::requests::Collector;

/// What the user said about the columns.
#[derive(Default)]
pub(super) struct Choice {
    pub column: Option<String>,
    pub addresses: bool,
}

impl Choice {
    /// Whether a column of this name could hold the pages.
    pub fn accepts(&self, name: &str) -> bool {
        let name = simplify(name);
        is_id(&name) || is_address(&name) || self.column.as_deref().map(simplify) == Some(name)
    }
}

/// A name without its letter case, spaces and punctuation.
pub(super) fn simplify(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn is_id(name: &str) -> bool {
    const NAMES: &str = "page id pageid pagenumber pagenum pageno pageindex objid objectid vpn";
    NAMES.split(' ').any(|known| known == name)
}

fn is_address(name: &str) -> bool {
    name.ends_with("addr")
        || name.contains("address")
        || matches!(name, "va" | "offset" | "ptr" | "pointer")
}

fn is_size(name: &str) -> bool {
    const NAMES: &str = "size bytes nbytes length len sizebytes sizeinbytes accesssize requestsize";
    NAMES.split(' ').any(|known| known == name)
}

fn is_access(name: &str) -> bool {
    const NAMES: &str = "op operation rw readwrite access accesstype type kind mode write iswrite";
    NAMES.split(' ').any(|known| known == name)
}

/// A whole number: decimal, hex after `0x`, or as programs print one that they hold as a float.
/// Three zeros after a point could be thousands, so they are refused.
pub(super) fn number(text: &str) -> Option<u64> {
    if let Some(digits) = text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        return u64::from_str_radix(digits, 16).ok();
    }
    let whole = text.strip_suffix(".0").or(text.strip_suffix(".00")).unwrap_or(text);
    whole.parse().ok().or_else(|| scientific(text))
}

/// `1.2300e+02` or `1e+05`, but not `1.23e+05`, which may have been rounded.
fn scientific(text: &str) -> Option<u64> {
    let (mantissa, exponent) = text.split_once("e+").or_else(|| text.split_once("E+"))?;
    let exponent: u8 = exponent.parse().ok()?;
    let Some((first, decimals)) = mantissa.split_once('.') else {
        return mantissa.parse::<u64>().ok()?.checked_mul(10u64.checked_pow(exponent.into())?);
    };
    let (digits, fraction) = decimals.split_at_checked(exponent.into())?;
    format!("{first}{digits}").parse().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
}

/// Whether it is hex with no `0x`, and too like a number to be a word.
pub(super) fn is_bare_hex(text: &str) -> bool {
    u64::from_str_radix(text, 16).is_ok()
        && text.bytes().any(|byte| byte.is_ascii_digit())
        && number(text).is_none()
}

/// Whether a value means a write. Flags count only in a column whose name says what is flagged.
fn is_write(text: &str, flags: bool) -> Option<bool> {
    let among = |words: &str| words.split(' ').any(|word| word.eq_ignore_ascii_case(text));
    if among("r read rd l ld load get") || (flags && among("0 false no")) {
        Some(false)
    } else if among("w write wr s st store put set rw m modify") || (flags && among("1 true yes")) {
        Some(true)
    } else {
        None
    }
}

/// The positions of the columns that matter.
pub(super) struct Columns {
    pub key: usize,
    pub size: Option<usize>,
    pub access: Option<usize>,
    pub addresses: bool,
    /// Whether the keys are hex with no `0x`.
    pub hex: bool,
    flags: bool,
    warning: Option<String>,
}

impl Columns {
    /// Finds the columns from their names (none if there is no header) and the first rows, which
    /// start at line `line`.
    pub fn find(
        names: &[String],
        rows: &[Vec<String>],
        choice: &Choice,
        line: u64,
    ) -> Result<Self> {
        let simple: Vec<String> = names.iter().map(|name| simplify(name)).collect();
        let first = rows.first().map_or(&[][..], Vec::as_slice);
        let key = find_key(names, first, choice).map_err(|problem| at_line(line, problem))?;
        let addresses = choice.addresses || simple.get(key).is_some_and(|name| is_address(name));
        let named = |test: fn(&str) -> bool| {
            simple.iter().enumerate().filter(move |(at, name)| *at != key && test(name))
        };

        let sizes: Vec<usize> = named(is_size).map(|(at, _)| at).filter(|_| addresses).collect();
        if let [a, b, ..] = sizes[..] {
            let (a, b) = (excerpt(&names[a]), excerpt(&names[b]));
            return Err(at_line(
                line,
                format!("the size column is ambiguous: both {a} and {b} could be it; rename one"),
            ));
        }

        let flags = |at: usize| matches!(simple.get(at), Some(name) if name.ends_with("write") || name == "rw");
        let holds_access = |at: &usize| {
            let mut values = rows.iter().filter_map(|row| row.get(*at));
            values.any(|value| is_write(value, flags(*at)).is_some())
        };
        let access = match names {
            [] => (0..first.len()).find(holds_access),
            _ => named(is_access).map(|(at, _)| at).find(holds_access),
        };
        let warning = named(is_access).next().filter(|_| access.is_none()).map(|(at, _)| {
            let name = excerpt(&names[at]);
            format!("the column {name} does not hold r or w, so every request counts as a read")
        });

        // One stray word must stay an error, and not turn a decimal column into hex.
        let lettered = rows.iter().filter(|row| row.get(key).is_some_and(|text| is_bare_hex(text)));
        let lettered = lettered.count();
        let hex =
            lettered * 4 >= rows.len() && lettered >= if addresses { rows.len().min(2) } else { 3 };
        let (size, flags) = (sizes.first().copied(), access.is_some_and(flags));
        Ok(Self { key, size, access, addresses, hex, flags, warning })
    }

    pub fn warn(&mut self, out: &mut Collector<'_>) {
        out.warnings.extend(self.warning.take());
    }

    /// Adds the requests of one row, whose values `field` gives by position.
    pub fn push<'a>(
        &self,
        line: u64,
        field: impl Fn(usize) -> &'a str,
        out: &mut Collector<'_>,
    ) -> Result<()> {
        let wrong = |text: &str, what: &str, form: &str| -> Error {
            let problem = match text {
                "" => format!("the {what} is missing"),
                _ => format!("{} is not a valid {what}", excerpt(text)),
            };
            at_line(line, format!("{problem}; write {form}, or remove the line"))
        };
        let text = field(self.key);
        let bare = self.hex.then(|| u64::from_str_radix(text, 16).ok()).flatten();
        let value = bare.or_else(|| number(text)).ok_or_else(|| {
            let what = if self.addresses { "address" } else { "page id" };
            wrong(text, what, "a whole number from 0 to 2^64 - 1, in decimal or as 0x hex")
        })?;
        let write = match self.access.map(&field) {
            None => false,
            Some(text) => {
                is_write(text, self.flags).ok_or_else(|| wrong(text, "access", "r or w"))?
            }
        };
        let Some(text) = self.size.map(&field) else { return out.push(value, write) };
        let with_unit = || parse_size(text).ok().filter(|_| text.ends_with(char::is_alphabetic));
        let bytes = number(text).or_else(with_unit);
        let bytes = bytes.ok_or_else(|| wrong(text, "size", "a whole number of bytes"))?;
        out.push_range(value, bytes, write, |problem| at_line(line, problem))
    }
}

fn find_key(names: &[String], first: &[String], choice: &Choice) -> Result<usize, String> {
    let width = names.len().max(first.len());
    let list = |positions: &[usize]| {
        let label =
            |at: &usize| names.get(*at).map_or(format!("column {}", at + 1), |name| excerpt(name));
        positions.iter().take(12).map(label).collect::<Vec<_>>().join(", ")
    };
    let matching = |test: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..names.len()).filter(|at| test(&names[*at])).collect()
    };
    let all: Vec<usize> = (0..width).collect();
    let candidates = match &choice.column {
        Some(column) => {
            match (matching(&|name| simplify(name) == simplify(column)), column.trim().parse()) {
                (named, _) if !named.is_empty() => named,
                (_, Ok(number)) if (1..=width).contains(&number) => vec![number - 1],
                _ => {
                    return Err(format!(
                        "there is no column {}; pass --column with a number from 1 to {width} or a \
                     name (found: {})",
                        excerpt(column),
                        list(&all)
                    ));
                }
            }
        }
        None if width == 1 => vec![0],
        None if names.is_empty() => (0..width)
            .filter(|at| number(&first[*at]).is_some() || is_bare_hex(&first[*at]))
            .collect(),
        None => match matching(&|name| is_address(&simplify(name))) {
            addresses if choice.addresses && !addresses.is_empty() => addresses,
            _ => matching(&|name| choice.accepts(name)),
        },
    };
    match candidates[..] {
        [key] => Ok(key),
        _ => Err(format!(
            "the page column is ambiguous: it could be any of {}; pick one with --column NAME or \
             --column NUMBER",
            list(if candidates.is_empty() { &all } else { &candidates })
        )),
    }
}
