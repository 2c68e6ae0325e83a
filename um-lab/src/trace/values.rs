//! What a column's name says that it holds, and how values are spelled.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::flags::simplify;
use super::requests::Op;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Id,
    /// A key of any spelling.
    Key,
    /// A place in sectors or blocks, whose size only the user knows.
    Block,
    Address,
    Size,
    /// Perhaps the size of the request, or perhaps of something else.
    OtherSize,
    /// A number of pages, blocks or repeats.
    Count,
    Op,
    /// What the pages may belong to: a device, a file, a process or a layer.
    Owner,
    Unknown,
}

/// Patterns for simplified names. The first that matches holds.
const ROLES: [(Role, &str); 9] = [
    (Role::Id, "page(id|number|num|no|index)?|id|obj(ect)?id|vpn"),
    (Role::Key, "(cache)?key|ur[li]|hashids"),
    (
        Role::Block,
        "(start(ing)?|first)?(s?lba|lbn|sector|block|blk)(id|no|num|number)?|(start|first)(page)?|(logicalblock|sector)address",
    ),
    (Role::Address, ".*addr|.*address.*|va|(byte|io|file)?offset|ptr|pointer"),
    (Role::Size, "(access|request|req|io|transfer)?size|n?bytes|length|len|size(in)?bytes"),
    (
        Role::Count,
        "(op|block|blk|page|sector)?(count|cnt)|repeats?|nlb|nr(sector|sect)|.*(blocks|blks|sectors|pages)|(size|length|len).*[km]i?b",
    ),
    (Role::OtherSize, ".*(size|bytes|length|len)"),
    (
        Role::Op,
        "op(eration|code|type)?|rw(bs)?|readwrite|(access|io|req|request)?type|access|kind|mode|(is)?write|cmd|command|method",
    ),
    (
        Role::Owner,
        "(dev|device|disk|drive|vol|volume|lun|asu|host|file|path|inode|ino|layer|table|tensor|buffer|object|obj|pid|asid|process|tenant|namespace|ns|major|minor)(id|idx|index|no|num|number|name)?",
    ),
];

pub(super) fn role(name: &str) -> Role {
    static PATTERNS: LazyLock<[(Role, Regex); 9]> = LazyLock::new(|| {
        ROLES.map(|(role, names)| (role, Regex::new(&format!("^({names})$")).expect("tested")))
    });
    let name = simplify(name);
    PATTERNS.iter().find(|(_, names)| names.is_match(&name)).map_or(Role::Unknown, |row| row.0)
}

/// What a word for an operation means. `rwbs` is blktrace's, with its marks for readahead and so on.
pub(super) fn op(word: &str) -> Option<Op> {
    Some(match word.to_ascii_lowercase().as_str() {
        "r" | "read" | "rd" | "l" | "ld" | "load" | "get" | "gets" | "get_lease" | "head"
        | "ra" | "rm" => Op::Read,
        "w" | "write" | "wr" | "s" | "st" | "store" | "put" | "set" | "rw" | "m" | "modify"
        | "ws" | "wm" => Op::Write,
        "set_lease" | "add" | "replace" | "cas" | "append" | "prepend" | "incr" | "decr"
        | "post" | "update" | "insert" => Op::Write,
        "delete" | "del" | "remove" | "trim" | "discard" | "free" => Op::Delete,
        "skip" => Op::Skip,
        _ => return None,
    })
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

/// Whether it has hex digits alone, and a letter among them.
pub(super) fn is_bare_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit()) && text.contains(char::is_alphabetic)
}

/// Whether it is a number, sound or not: `-5` and `1.5` are mistakes to report, not keys or titles.
pub(super) fn is_numeric(text: &str) -> bool {
    let is_sign = |c: char| "+-.,'eE\u{2212}\u{a0}\u{202f}".contains(c);
    text.contains(char::is_numeric)
        && (number(text).is_some()
            || is_bare_hex(text)
            || text.chars().all(|c| c.is_numeric() || is_sign(c)))
}

/// Whether it is a date, a time of day or seconds with a fraction, and so no key.
pub(super) fn is_time(text: &str) -> bool {
    static TIME: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"^\[?(-?\d*[.,]\d+([eE]-?\+?\d+)?\]?:?$|\d{1,4}[-/.]\d\d?[-/.]\d{2,4}($|[ T])|\d\d?:\d\d)";
        Regex::new(pattern).expect("tested")
    });
    number(text).is_none() && TIME.is_match(text)
}

/// Whether more than half of the items pass the test.
pub(super) fn most<T>(items: impl Iterator<Item = T>, test: impl Fn(T) -> bool) -> bool {
    items.map(|item| if test(item) { 1 } else { -1 }).sum::<i64>() > 0
}
