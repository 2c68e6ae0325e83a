//! uvm-eval's kernel logs: `priority,sequence,microseconds,flags;payload` on each line.
//!
//! The payload `s,` opens a batch of faults, `b,` closes it and `f,` is a fault. Any other is some
//! other message of the kernel's.

use um_core::Result;

use super::lines::{self, Lines, at_line, excerpt};
use super::requests::Collector;

/// What follows the prefix, if the line is a kernel log record.
pub(super) fn payload(line: &str) -> Option<&str> {
    let (prefix, payload) = line.split_once(';')?;
    let mut fields = prefix.split(',').map(str::trim);
    let numbered = (0..3).all(|_| fields.next().is_some_and(|field| field.parse::<u64>().is_ok()));
    (numbered && matches!(fields.next(), Some("-" | "c" | "+"))).then_some(payload.trim())
}

pub(super) fn read(mut lines: Lines, out: &mut Collector<'_>) -> Result<()> {
    let (mut started, mut in_batch, mut joined) = (false, false, false);
    while let Some((number, line)) = lines.next()? {
        let raw = String::from_utf8_lossy(line);
        let line = lines::trim(&raw);
        let Some(payload) = payload(line) else {
            // The kernel continues a record with indented `KEY=value` lines.
            let is_title = !started && !line.starts_with(|c: char| c.is_ascii_digit());
            if lines::is_idle(line) || is_title || (raw.starts_with(' ') && line.contains('=')) {
                continue;
            }
            return Err(at_line(
                number,
                format!(
                    "{} is not a kernel log record like \"4,17,2567,-;f,7fb144000000,...\"; correct \
                 or remove the line",
                    excerpt(line)
                ),
            ));
        };
        started = true;
        let mut fields = payload.split(',').map(str::trim);
        match fields.next() {
            Some("s") => (in_batch, joined) = (true, false),
            Some("b") => (in_batch, joined) = (false, false),
            Some("f") => {
                let (address, write) = fault(fields).ok_or_else(|| {
                    at_line(number, format!(
                        "the fault {} is truncated or malformed: it needs a hex address, a time, \
                         a fault type and an access type; correct or remove the line",
                        excerpt(payload)
                    ))
                })?;
                out.push_fault(address, write, joined)?;
                joined = in_batch;
            }
            _ => {}
        }
    }
    Ok(())
}

fn fault<'a>(mut fields: impl Iterator<Item = &'a str>) -> Option<(u64, bool)> {
    let address = u64::from_str_radix(fields.next()?.trim_start_matches("0x"), 16).ok()?;
    // The driver's access types: 0 prefetch, 1 read, 2 write, and then the atomics.
    let access: u8 = fields.nth(2)?.parse().ok()?;
    Some((address, access >= 2))
}
