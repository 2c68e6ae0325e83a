//! A manager's settings, and the defaults that follow from its back end.

use std::fmt;
use std::io::Write;
use std::sync::Arc;

use crate::backend::{Backend, Capabilities};
use crate::engine::{MAX_PAGE_BYTES, Settings};
use crate::policy::{self, Policy};
use crate::prefetch::{self, Prefetcher};
use crate::{Device, Error, Pack, Result, SpillFile, format_size};

/// A derived page size leaves the smallest budget at least this many frames, where it can, so that
/// the frames in flight are a small share of it.
const AMPLE_FRAMES: u64 = 256;
/// Host pages for a read and a write, and for the pages that each passes on.
const LEAST_SPILLING_PAGES: u64 = 4;
/// A spilling manager keeps up with a disk only with pages this large, which the system can give it
/// in one piece. It takes them if its budget and its host limit each hold this many.
const DISK_PAGE_BYTES: u64 = 2 << 20;
const ENOUGH_DISK_PAGES: u64 = 16;

/// A policy or a prefetcher: a built-in name, or the user's name and maker.
pub struct Choice<T: ?Sized> {
    /// The name shown in recordings.
    pub name: String,
    /// Makes one for each device; `None` for a built-in one.
    pub make: Option<Arc<dyn Fn() -> Box<T> + Send + Sync>>,
}

impl<T: ?Sized> Choice<T> {
    /// The built-in one with this name.
    pub fn named(name: &str) -> Self {
        Self { name: name.trim().to_ascii_lowercase(), make: None }
    }
}

/// What [`Manager::new`](super::Manager::new) takes. Programs use `um::Builder`, which documents
/// each setting.
#[allow(missing_docs)]
pub struct Config {
    pub ordinals: Vec<usize>,
    pub budget: Option<u64>,
    pub device_budgets: Vec<(Device, u64)>,
    pub page_bytes: Option<u64>,
    pub policy: Choice<dyn Policy>,
    pub prefetch: Choice<dyn Prefetcher>,
    pub depth: usize,
    pub seed: u64,
    pub host_limit: u64,
    pub pinned_limit: u64,
    pub spill: Option<SpillFile>,
    pub pack: Pack,
    pub synchronous: bool,
    pub record: Option<Box<dyn Write + Send + Sync>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ordinals: Vec::new(),
            budget: None,
            device_budgets: Vec::new(),
            page_bytes: None,
            policy: Choice::named("auto"),
            prefetch: Choice::named("auto"),
            depth: 4,
            seed: 0,
            host_limit: u64::MAX,
            pinned_limit: u64::MAX,
            spill: None,
            pack: Pack::Auto,
            synchronous: false,
            record: None,
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("budget", &self.budget)
            .field("page_bytes", &self.page_bytes)
            .field("policy", &self.policy.name)
            .field("prefetch", &self.prefetch.name)
            .finish_non_exhaustive()
    }
}

impl Config {
    /// The largest page size that leaves a budget enough frames.
    pub fn ample_page_bytes(budget: u64) -> u64 {
        1 << (budget / AMPLE_FRAMES).max(1).ilog2()
    }

    /// Makes a policy and a prefetcher for one device.
    pub fn advisers(&self) -> Result<(Box<dyn Policy>, Box<dyn Prefetcher>)> {
        let policy = match &self.policy.make {
            Some(make) => make(),
            None => policy::by_name(&self.policy.name)?,
        };
        let prefetcher = match &self.prefetch.make {
            Some(make) => make(),
            None => prefetch::by_name(&self.prefetch.name)?,
        };
        Ok((policy, prefetcher))
    }

    /// Fills in the defaults, and checks the result.
    pub fn settings(&self, backend: &dyn Backend) -> Result<Settings> {
        let abilities = backend.capabilities();
        if self.spill.is_some() && abilities.coherent {
            let message = format!(
                "the {} back end cannot spill to disk; choose cuda or sim, or set no spill folder",
                backend.name()
            );
            return Err(Error::invalid(message));
        }
        let own = |device| self.device_budgets.iter().rfind(|(d, _)| *d == device).map(|own| own.1);
        if let Some((device, _)) =
            self.device_budgets.iter().find(|(d, _)| d.0 >= abilities.devices)
        {
            let devices = abilities.devices;
            return Err(Error::invalid(format!("there is no {device}; the manager has {devices}")));
        }
        let budgets: Vec<u64> = (0..abilities.devices)
            .map(Device)
            .map(|device| {
                own(device).or(self.budget).map_or_else(|| backend.default_budget(device), Ok)
            })
            .collect::<Result<_>>()?;
        let page_bytes = match self.page_bytes {
            None => self.derive_page_bytes(&budgets, &abilities),
            Some(bytes) if bytes.is_power_of_two() && bytes >= abilities.min_page_bytes => bytes,
            Some(bytes) => {
                return Err(Error::invalid(format!(
                    "the page size on {} must be a power of two of at least {}, not {bytes} bytes",
                    backend.name(),
                    format_size(abilities.min_page_bytes),
                )));
            }
        };
        check_budgets(&budgets, page_bytes, backend)?;
        let least = page_bytes.saturating_mul(LEAST_SPILLING_PAGES);
        if self.spill.is_some() && self.host_limit < least {
            return Err(Error::invalid(format!(
                "a host limit of {} is too small to spill through: give at least {} ({LEAST_SPILLING_PAGES} pages of {})",
                format_size(self.host_limit),
                format_size(least),
                format_size(page_bytes),
            )));
        }
        Ok(Settings {
            page_bytes,
            budgets,
            depth: self.depth,
            seed: self.seed,
            in_place: abilities.in_place,
            peer_copies: abilities.peer_copies,
            coherent: abilities.coherent,
            pack: false,
            files_stay: false,
        })
    }

    fn derive_page_bytes(&self, budgets: &[u64], abilities: &Capabilities) -> u64 {
        let least = budgets.iter().copied().min().unwrap_or(0);
        let mut wanted = Self::ample_page_bytes(least);
        if self.spill.is_some() && least.min(self.host_limit) / DISK_PAGE_BYTES >= ENOUGH_DISK_PAGES
        {
            wanted = wanted.max(DISK_PAGE_BYTES);
        }
        let few_enough = total(budgets).div_ceil(abilities.max_frames).next_power_of_two();
        let few_enough = few_enough.min(MAX_PAGE_BYTES);
        abilities.best_page_bytes.min(wanted).max(few_enough).max(abilities.min_page_bytes)
    }
}

fn total(budgets: &[u64]) -> u64 {
    budgets.iter().fold(0, |sum, budget| sum.saturating_add(*budget))
}

pub(super) fn check_budgets(budgets: &[u64], page_bytes: u64, backend: &dyn Backend) -> Result<()> {
    let abilities = backend.capabilities();
    let most = abilities.max_frames.saturating_mul(MAX_PAGE_BYTES);
    let most = backend.budget_limit().map_or(most, |limit| limit.min(most));
    if total(budgets) > most {
        return Err(Error::invalid(format!(
            "a budget of {}{} is more than `{}` can hold on this machine; give at most {}",
            format_size(total(budgets)),
            if budgets.len() > 1 { " over all devices" } else { "" },
            backend.name(),
            format_size(most),
        )));
    }
    let page = format_size(page_bytes);
    let least = page_bytes.saturating_mul(abilities.min_frames);
    if let Some(budget) = budgets.iter().find(|budget| **budget < least) {
        let smaller =
            if page_bytes > abilities.min_page_bytes { ", or use smaller pages" } else { "" };
        return Err(Error::invalid(format!(
            "a budget of {} is too small: give at least {} ({} pages of {page}){smaller}",
            format_size(*budget),
            format_size(least),
            abilities.min_frames,
        )));
    }
    if total(budgets) / page_bytes > abilities.max_frames {
        return Err(Error::invalid(format!(
            "a budget of {} needs more than the limit of {} pages of {page}; use larger pages",
            format_size(total(budgets)),
            abilities.max_frames,
        )));
    }
    Ok(())
}
