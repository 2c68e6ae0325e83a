//! How numbers, times and operations are spelled.

use std::sync::LazyLock;

use regex_lite::Regex;
use rustc_hash::FxHashMap;

use super::requests::Op;

/// What a word for an operation means. Among them are memcached's, CacheLib's and blktrace's.
pub(super) fn op(word: &str) -> Option<Op> {
    const READS: &str = "r read rd l ld load get gets get_lease head ra rm fetch ifetch";
    const WRITES: &str = "w write wr s st store put set rw m modify ws wm set_lease add replace cas \
                          append prepend incr decr post update insert atomic";
    const DELETES: &str = "delete del remove trim discard free";
    static OPS: LazyLock<FxHashMap<&str, Op>> = LazyLock::new(|| {
        let all =
            [(READS, Op::Read), (WRITES, Op::Write), (DELETES, Op::Delete), ("skip", Op::Skip)];
        all.iter().flat_map(|(words, op)| words.split(' ').map(|word| (word, *op))).collect()
    });
    OPS.get(&*word.to_ascii_lowercase()).copied()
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

pub(super) fn is_words(text: &str) -> bool {
    text.chars().all(|c| c.is_alphabetic() || "_ ".contains(c))
}

/// Whether it is a date, a time of day or seconds with a fraction, and so no key.
pub(super) fn is_time(text: &str) -> bool {
    static TIME: LazyLock<Regex> = LazyLock::new(|| {
        let seconds = r"-?\d*[.,]\d+([eE][-+]?\d+)?\]?:?$";
        let date = r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}($|[ T])|(\d\d? )?[A-Z][a-z]+ (\d\d?, )?\d{4}";
        Regex::new(&format!(r"^\[?({seconds}|{date}|\d\d?:\d\d)")).expect("tested")
    });
    number(text).is_none() && TIME.is_match(text)
}

/// Whether more than half of the items pass the test.
pub(super) fn most<T>(items: impl Iterator<Item = T>, test: impl Fn(T) -> bool) -> bool {
    items.map(|item| if test(item) { 1 } else { -1 }).sum::<i64>() > 0
}
