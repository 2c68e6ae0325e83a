//! uvm-eval's kernel logs, as `/dev/kmsg`, `dmesg`, `journalctl` or a syslog file gives them.
//!
//! Each tool puts a prefix of its own before the message. The message `s,` opens a batch of faults,
//! `b,` closes it and `f,` is a fault. Any other is some other message of the kernel's.

use um_core::Result;

use super::lines::{Lines, at_line, excerpt, is_idle, trim};
use super::requests::{Collector, Op};

/// Whether the line starts with `/dev/kmsg`'s `priority,sequence,microseconds,flags;`.
fn is_kmsg(line: &str) -> bool {
    let mut fields = line.split_once(';').unwrap_or_default().0.split(',').map(str::trim);
    let numbered = (0..3).all(|_| fields.next().is_some_and(|field| field.parse::<u64>().is_ok()));
    numbered && matches!(fields.next(), Some("-" | "c" | "+"))
}

/// What follows `tag` where it starts a message. In JSON a quote ends the message.
fn message<'a>(line: &'a str, tag: &str) -> Option<&'a str> {
    let starts = |(at, _): &(usize, _)| {
        *at == 0
            || line[..*at].ends_with([' ', '\t', ';', ']', '>', '"'])
            || line[..*at].ends_with("[0m")
    };
    let (at, _) = line.match_indices(tag).find(starts)?;
    line[at + tag.len()..].split('"').next()
}

fn fault(fields: &str) -> Option<(u64, Op)> {
    let mut fields = fields.split(',').map(str::trim);
    let address = u64::from_str_radix(fields.next()?.trim_start_matches("0x"), 16).ok()?;
    // The driver's access types: 0 prefetch, 1 read, 2 write, and then the atomics.
    let access: u8 = fields.nth(2)?.parse().ok()?;
    Some((address, if access >= 2 { Op::Write } else { Op::Read }))
}

/// Whether the lines of `text` are a log. Any number of other messages may come first.
pub(super) fn is_log<'a>(mut lines: impl Iterator<Item = &'a str> + Clone, text: &str) -> bool {
    let is_fault = |fields: &str| fields.split(',').count() > 8 && fault(fields).is_some();
    lines.clone().take(32).any(is_kmsg)
        || (text.contains("f,") && lines.any(|line| message(line, "f,").is_some_and(is_fault)))
}

pub(super) fn read(mut lines: Lines, out: &mut Collector<'_>) -> Result<()> {
    let (mut kmsg, mut in_batch, mut joined, mut lost) = (false, false, false, None);
    while let Some((number, line)) = lines.next()? {
        let line = trim(&line);
        let refuse = |problem| {
            at_line(number, format!("{} is {problem}; correct or remove the line", excerpt(line)))
        };
        let mark = |tag| message(line, tag).is_some_and(|rest| rest.trim().is_empty());
        kmsg = kmsg || is_kmsg(line);
        if is_idle(line) {
            out.skip("blank or comment", 1);
        } else if kmsg && line.starts_with(char::is_numeric) && !is_kmsg(line) {
            return Err(refuse("not a kernel log record like \"4,17,2567,-;f,7fb144000000,...\""));
        } else if let Some(fields) = message(line, "f,")
            && (!fields.starts_with(' ') || fault(fields).is_some())
        {
            let (address, op) = fault(fields).ok_or_else(|| {
                refuse(
                    "a truncated or malformed fault: it needs a hex address, a time and two types",
                )
            })?;
            out.push_fault(address, op, joined)?;
            joined = in_batch;
        } else if mark("s,") || mark("b,") {
            (in_batch, joined) = (mark("s,"), false);
        } else {
            out.skip("of other messages", 1);
            let losses = ["messages dropped", "messages lost", "messages may be lost", "Missed "];
            lost = lost.or(losses.iter().any(|loss| line.contains(loss)).then_some(number));
        }
    }
    let warning =
        |number| format!("line {number} says that the log lost messages, so it may lack faults");
    out.warnings.extend(lost.map(warning));
    Ok(())
}
