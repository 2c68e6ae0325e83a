//! The settings, and the one text form that sessions, C callers and `UM_STANDIN` share.

use crate::{Code, Failure};

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub devices: usize,
    pub memory: u64,
    pub pinned: u64,
    pub granularity: u64,
    pub version: u32,
    pub polls: u32,
    pub seed: Option<u64>,
    pub symbols: Option<String>,
    pub races: bool,
    pub vmm: bool,
    pub host_handles: bool,
    pub register: bool,
    pub read_only_register: bool,
    pub peer: bool,
    pub pools: bool,
    pub managed: bool,
    pub concurrent: bool,
    pub pageable: bool,
    pub mps: bool,
    pub packing: bool,
    pub trace: bool,
    pub failure: Option<Failure>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: 2,
            memory: 4 << 30,
            pinned: u64::MAX,
            granularity: 64 << 10,
            version: 13000,
            polls: 8,
            seed: None,
            symbols: None,
            races: true,
            vmm: true,
            host_handles: true,
            register: true,
            read_only_register: true,
            peer: true,
            pools: true,
            managed: true,
            concurrent: true,
            pageable: false,
            mps: false,
            packing: false,
            trace: false,
            failure: None,
        }
    }
}

impl Config {
    pub fn from_environment() -> Self {
        let mut config = Self::default();
        if let Err(why) = config.apply(&std::env::var("UM_STANDIN").unwrap_or_default()) {
            panic!("UM_STANDIN: {why}");
        }
        config
    }

    /// Applies `key=value` pairs that commas separate.
    pub fn apply(&mut self, settings: &str) -> Result<(), String> {
        for pair in settings.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            pair.split_once('=')
                .and_then(|(key, value)| self.set(key, value))
                .ok_or_else(|| format!("bad setting {pair:?}; see tests/standin/README.md"))?;
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let flag = || ["0", "1"].iter().position(|text| *text == value).map(|at| at == 1);
        match key {
            "devices" => self.devices = value.parse().ok().filter(|n| *n <= MAX_DEVICES)?,
            "memory" => self.memory = size(value)?,
            "pinned" => self.pinned = size(value)?,
            "granularity" => {
                self.granularity = size(value).filter(|n| n.is_power_of_two() && *n >= 4096)?;
            }
            "version" => self.version = value.parse().ok()?,
            "polls" => self.polls = value.parse().ok()?,
            "seed" if value == "none" => self.seed = None,
            "seed" => self.seed = Some(value.parse().ok()?),
            "symbols" => self.symbols = Some(value.into()),
            "races" => self.races = flag()?,
            "vmm" => self.vmm = flag()?,
            "host_handles" => self.host_handles = flag()?,
            "register" => self.register = flag()?,
            "read_only_register" => self.read_only_register = flag()?,
            "peer" => self.peer = flag()?,
            "pools" => self.pools = flag()?,
            "managed" => self.managed = flag()?,
            "concurrent" => self.concurrent = flag()?,
            "pageable" => self.pageable = flag()?,
            "packing" => self.packing = flag()?,
            "mps" => self.mps = flag()?,
            "trace" => self.trace = flag()?,
            "fail" if value == "none" => self.failure = None,
            "fail" => self.failure = Some(failure(value)?),
            _ => return None,
        }
        Some(())
    }
}

pub(crate) const MAX_DEVICES: usize = 8;

fn size(text: &str) -> Option<u64> {
    let (number, shift) = [("KiB", 10), ("MiB", 20), ("GiB", 30), ("", 0)]
        .into_iter()
        .find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)))?;
    number.parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// `FUNCTION:NTH:CODE`, where `*` is any function and `NTH+` goes on failing.
fn failure(text: &str) -> Option<Failure> {
    let [function, nth, code] = text.split(':').collect::<Vec<_>>().try_into().ok()?;
    let failure = if function == "*" { Failure::any() } else { Failure::named(function)? };
    let failure = failure.nth(nth.trim_end_matches('+').parse().ok()?);
    let failure = failure.code(Code(code.parse().ok()?));
    Some(if nth.ends_with('+') { failure.until_cleared() } else { failure })
}
