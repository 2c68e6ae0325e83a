//! Prefetchers: the [`Prefetcher`] trait, and the built-in ones by name.
//!
//! Prefetchers see page addresses (the byte address over the page size), so neighbours in a buffer
//! have consecutive numbers. Like a policy, a prefetcher only advises.

mod learned;
pub(crate) mod order;
mod sequential;
mod stride;
mod tree;

use crate::{Error, Result};

/// The most pages that a built-in prefetcher names in one prediction.
const MOST_AHEAD: usize = 1024;

/// The engine's side of a prediction.
pub trait Lookahead {
    /// Whether the page is on the device.
    fn is_resident(&self, page: u64) -> bool;

    /// Names the next page expected, and returns whether the engine wants another. A resident
    /// page is kept from eviction, a page that holds data elsewhere is fetched, and any other is
    /// passed over.
    fn expect(&mut self, page: u64) -> bool;
}

/// Predicts the pages that a device will need next. Each device has a prefetcher of its own.
///
/// For each lease or fault the engine calls [`observe`](Self::observe) on every page in order, and
/// then [`predict`](Self::predict) once, unless there is nothing to fetch.
pub trait Prefetcher: Send {
    /// Gives the page size, before any other call.
    fn configure(&mut self, _page_bytes: u64) {}

    /// The page was requested. `missed` is false if it was resident, prefetched or not.
    fn observe(&mut self, page: u64, missed: bool);

    /// Names the pages expected next, soonest first and resident ones included, until
    /// [`Lookahead::expect`] returns false or no more are known.
    fn predict(&mut self, ahead: &mut dyn Lookahead);

    /// How many pages it needs to have fetched and unused at once, if the pipeline depth may be
    /// too few. The engine grants at most half of the device.
    fn reach(&self) -> usize {
        1
    }
}

/// Names the pages until the engine has enough. It looks only so many pages ahead, so one that was
/// just named, such as an accumulator, is not named again.
fn expect_all(ahead: &mut dyn Lookahead, pages: impl Iterator<Item = u64>) {
    let (mut named, mut oldest) = ([None; 4], 0);
    for page in pages.take(MOST_AHEAD) {
        if named.contains(&Some(page)) {
            continue;
        }
        (named[oldest], oldest) = (Some(page), (oldest + 1) % named.len());
        if !ahead.expect(page) {
            return;
        }
    }
}

struct Never;

impl Prefetcher for Never {
    fn observe(&mut self, _page: u64, _missed: bool) {}
    fn predict(&mut self, _ahead: &mut dyn Lookahead) {}
}

type Make = fn() -> Box<dyn Prefetcher>;

const BUILT_IN: &[(&str, Make)] = &[
    ("auto", || Box::<learned::Learned>::default()),
    ("none", || Box::new(Never)),
    ("sequential", || Box::new(sequential::Sequential::new(1))),
    ("stride", || Box::<stride::Stride>::default()),
    ("learned", || Box::<learned::Learned>::default()),
    ("tree", || Box::<tree::Tree>::default()),
];

/// The names of the built-in prefetchers.
pub fn names() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().map(|(name, _)| *name)
}

/// Makes a built-in prefetcher. Letter case does not matter.
pub fn by_name(name: &str) -> Result<Box<dyn Prefetcher>> {
    match BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim())) {
        Some((_, make)) => Ok(make()),
        None => Err(Error::invalid(format!(
            "unknown prefetcher {name:?}; choose one of {}",
            names().collect::<Vec<_>>().join(", ")
        ))),
    }
}
