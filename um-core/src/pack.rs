//! The setting for packed pages.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// Whether pages that do not fit the budget are packed, so that more of them stay on the device and
/// fewer bytes cross the link. Packing is lossless, and leaves alone data that it cannot shrink.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pack {
    /// On `cuda`, with one device and a budget of 32 pages or more, if the kernels can be loaded.
    #[default]
    Auto,
    /// On `sim` and with a smaller budget too. It is an error if the kernels cannot be loaded.
    On,
    /// Never.
    Off,
}

const NAMES: [(&str, Pack); 3] = [("auto", Pack::Auto), ("on", Pack::On), ("off", Pack::Off)];

impl FromStr for Pack {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        known.map(|(_, pack)| *pack).ok_or_else(|| {
            Error::invalid(format!("unknown packing setting {name:?}; choose one of auto, on, off"))
        })
    }
}

impl fmt::Display for Pack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(_, pack)| pack == self).map_or("", |(name, _)| name))
    }
}
