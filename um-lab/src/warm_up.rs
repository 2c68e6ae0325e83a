//! The start of a trace that is played but not counted.

use std::str::FromStr;

use um_core::{Error, Result};

/// How much of a trace's start to leave out of the counts. It parses from `100000` or `10%`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum WarmUp {
    /// A number of requests, counted after ranges are split.
    Requests(u64),
    /// A percentage of the trace's requests, rounded down.
    Percent(f64),
}

impl WarmUp {
    /// Its length in a trace of `total` requests, of which it must leave some.
    pub(crate) fn requests(self, total: u64) -> Result<u64> {
        let requests = match self {
            Self::Requests(requests) => requests,
            Self::Percent(percent) if percent >= 0.0 => crate::capacity::share(percent, total),
            Self::Percent(percent) => return Err(not_a_warm_up(&format!("{percent}%"))),
        };
        if requests > 0 && requests >= total {
            return Err(leaves_nothing(requests));
        }
        Ok(requests)
    }
}

pub(crate) fn leaves_nothing(requests: u64) -> Error {
    Error::invalid(format!(
        "a warm-up of {requests} requests leaves none to count; pass a shorter --warm-up"
    ))
}

fn not_a_warm_up(text: &str) -> Error {
    Error::invalid(format!(
        "{text:?} is not a warm-up; give --warm-up a number of requests (100000) or a share of \
         them under 100% (10%)"
    ))
}

impl FromStr for WarmUp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = match text.trim().strip_suffix('%') {
            Some(number) => {
                number.trim().parse().ok().filter(|n| (0.0..100.0).contains(n)).map(Self::Percent)
            }
            None => text.trim().parse().ok().map(Self::Requests),
        };
        parsed.ok_or_else(|| not_a_warm_up(text))
    }
}
