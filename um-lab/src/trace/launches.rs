//! The text of a program's allocations, frees and launches.

use um_core::{Error, Result};

use super::lines::{Bytes, Lines, at_line, excerpt, is_idle, trim};

/// Room for a launch that names a hundred thousand allocations.
const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_MICROSECONDS: f64 = 1e15;

/// One line.
pub(crate) enum Call {
    Allocate { id: u64, bytes: u64 },
    Free(u64),
    Launch { microseconds: f64, ids: Vec<u64> },
    StepEnds,
}

/// Whether these lines, the last of which may be cut, are such a text.
pub(super) fn is_launches<'a>(mut lines: impl Iterator<Item = &'a str> + Clone) -> bool {
    lines.clone().take(2).all(|line| parse(line).is_ok())
        && lines.clone().any(|line| matches!(parse(line), Ok(Call::Allocate { .. })))
        && lines.any(|line| matches!(parse(line), Ok(Call::Launch { .. })))
}

/// Gives each call to `visit`, whose errors are blamed on the call's line.
pub(crate) fn each_call(text: Bytes, mut visit: impl FnMut(Call) -> Result<()>) -> Result<()> {
    let mut lines = Lines::new(text, MAX_LINE_BYTES);
    while let Some((number, line)) = lines.next()? {
        if !is_idle(trim(&line)) {
            parse(trim(&line)).and_then(&mut visit).map_err(|error| at_line(number, error))?;
        }
    }
    Ok(())
}

fn parse(line: &str) -> Result<Call> {
    let not = |word: &str, what: &str| Error::invalid(format!("{} is not {what}", excerpt(word)));
    let id = |word: &str| word.parse().map_err(|_| not(word, "an allocation's id"));
    Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["a", name, bytes] => Call::Allocate {
            id: id(name)?,
            bytes: bytes.parse().map_err(|_| not(bytes, "a number of bytes"))?,
        },
        ["f", name] => Call::Free(id(name)?),
        ["k", time, ref names @ ..] => Call::Launch {
            microseconds: (time.parse().ok())
                .filter(|time| (0.0..MAX_MICROSECONDS).contains(time))
                .ok_or_else(|| not(time, "a number of microseconds"))?,
            ids: names.iter().copied().map(id).collect::<Result<_>>()?,
        },
        ["step"] => Call::StepEnds,
        _ => return Err(not(line, "`a ID BYTES`, `f ID`, `k MICROSECONDS ID...` or `step`")),
    })
}
