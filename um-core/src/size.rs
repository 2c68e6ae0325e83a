//! Byte sizes as people write them.

use crate::{Error, Result};

/// Parses a size such as `1048576`, `64MiB`, `64 mib`, `1.5G` (binary) or `2GB` (decimal).
/// Fractions of a byte round down.
///
/// ```
/// # use um_core as um;
/// assert_eq!(um::parse_size("1.5 KiB")?, 1536);
/// # Ok::<(), um_core::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<u64> {
    let malformed = || {
        Error::invalid(format!(
            "{text:?} is not a size; write one like 1048576, 64MiB, 1.5G or 2GB"
        ))
    };
    let too_large = || Error::invalid(format!("the size {text:?} overflows 64 bits"));

    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
    let (number, unit) = lower.split_at(digits);
    let unit = unit_bytes(unit.trim_start()).ok_or_else(malformed)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(malformed());
    }
    // Eighteen decimals resolve a byte of the largest unit and keep the product within 128 bits.
    let fraction = &fraction[..fraction.len().min(18)];
    let value = |digits: &str| match digits {
        "" => Ok(0),
        _ => digits.parse::<u64>().map(u128::from).map_err(|_| too_large()),
    };
    let bytes = value(whole)? * unit + value(fraction)? * unit / 10u128.pow(fraction.len() as u32);
    u64::try_from(bytes).map_err(|_| too_large())
}

fn unit_bytes(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let mut letters = unit.chars();
    let power = "kmgtpe".find(letters.next()?)? as u32 + 1;
    match letters.as_str() {
        "" | "i" | "ib" => Some(1024u128.pow(power)),
        "b" => Some(1000u128.pow(power)),
        _ => None,
    }
}

/// Writes a size in the largest binary unit that it fills, such as `16 MiB` or `1.25 GiB`.
pub fn format_size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.checked_ilog2().unwrap_or(0) / 10;
    let number = format!("{:.2}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches('0').trim_end_matches('.'), UNITS[power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_every_spelling() {
        for (text, bytes) in [
            ("1048576", 1 << 20),
            ("64MiB", 64 << 20),
            (" 64 mib ", 64 << 20),
            ("1.5G", 3 << 29),
            ("2GB", 2_000_000_000),
            (".5k", 512),
            ("0.3KiB", 307),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
    }

    #[test]
    fn bad_sizes_name_their_fault() {
        for text in ["", ".", "-1", "1.2.3", "MiB", "4 parsecs", "1e9", "1é"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("not a size"), "{text}");
        }
        for text in ["16EiB", "99999999999999999999999"] {
            assert!(parse_size(text).unwrap_err().to_string().contains("overflows"), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_binary_units() {
        assert_eq!(format_size(0), "0 B");
        assert_eq!(format_size(1000), "1000 B");
        assert_eq!(format_size(16 << 20), "16 MiB");
        assert_eq!(format_size(5 << 28), "1.25 GiB");
    }
}
