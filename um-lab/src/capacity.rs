//! The room that a replay gives a policy.

use std::str::FromStr;

use um_core::{Error, Result, format_size, parse_size};

/// How much device memory a replay has. It parses from `122`, `64MiB` or `50%`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Capacity {
    /// A number of pages.
    Pages(u64),
    /// A size, rounded down to whole pages.
    Bytes(u64),
    /// A percentage of the trace's distinct pages, rounded down.
    Percent(f64),
}

impl Capacity {
    pub(crate) fn pages(self, page_bytes: u64, distinct: u64) -> Result<u64> {
        let (pages, origin) = match self {
            Self::Pages(pages) => (pages, pages.to_string()),
            Self::Bytes(bytes) => (
                bytes / page_bytes,
                format!("{} with pages of {}", format_size(bytes), format_size(page_bytes)),
            ),
            Self::Percent(percent) => {
                (share(percent, distinct), format!("{percent}% of {distinct} pages"))
            }
        };
        match pages {
            0 => Err(Error::invalid(format!(
                "a capacity of {origin} holds no page; give room for at least 1"
            ))),
            _ if pages.checked_mul(page_bytes).is_none() => Err(Error::invalid(format!(
                "a capacity of {pages} pages of {} overflows 64 bits; give a smaller one",
                format_size(page_bytes)
            ))),
            _ => Ok(pages),
        }
    }
}

/// A percentage of a count, rounded down. In integers, so that 29% of 100 is 29 and not 28.999...
pub(crate) fn share(percent: f64, count: u64) -> u64 {
    let millionths = u128::from((percent * 1e6).round() as u64);
    (millionths * u128::from(count) / 100_000_000).try_into().unwrap_or(u64::MAX)
}

impl FromStr for Capacity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let parsed = match text.strip_suffix('%') {
            Some(number) => number
                .trim()
                .parse()
                .ok()
                .filter(|n: &f64| n.is_finite() && *n >= 0.0)
                .map(Self::Percent),
            None if text.ends_with(char::is_alphabetic) => parse_size(text).ok().map(Self::Bytes),
            None => text.parse().ok().map(Self::Pages),
        };
        parsed.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a capacity; write whole pages (122), a size (64MiB) or a share \
                 of the distinct pages (50%), within 64 bits"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(text: &str) -> Result<u64> {
        text.parse::<Capacity>()?.pages(4096, 100)
    }

    #[test]
    fn every_spelling_rounds_down_to_pages() {
        for (text, expected) in
            [("122", 122), ("9 KiB", 2), ("29%", 29), (" 12.5 % ", 12), ("200%", 200)]
        {
            assert_eq!(pages(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn unusable_capacities_are_refused() {
        for text in ["0", "0.5%", "4095B"] {
            assert!(pages(text).unwrap_err().to_string().contains("holds no page"), "{text}");
        }
        for text in ["", "-1", "1.5", "nan%", "-5%", "many", "99999999999999999999"] {
            assert!(pages(text).unwrap_err().to_string().contains("not a capacity"), "{text}");
        }
        assert!(pages("18446744073709551615").unwrap_err().to_string().contains("overflows"));
    }
}
