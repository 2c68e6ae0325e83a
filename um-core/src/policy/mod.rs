//! Eviction policies: the [`Policy`] trait, and the built-in ones by name.
//!
//! A policy only advises. The engine checks each answer, so a wrong one, or a panic, costs time
//! and never data.

mod arc;
mod auto;
mod cflru;
mod clock;
#[doc(hidden)]
pub mod demand;
mod fifo;
mod lfu;
mod lirs;
mod list;
mod lru;
mod marks;
mod mru;
mod parameters;
mod queues;
mod random;
mod s3fifo;
mod sieve;
mod two_q;
mod wtinylfu;

use self::demand::{Frames, Tally};
use self::parameters::Parameters;
use crate::{Error, Result};

/// A page, as a policy knows it.
///
/// Pages are numbered densely from 0 in the order of their first use, so a policy can keep its
/// state in a `Vec`. A number is given to another page only after [`Policy::forget`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Page(u32);

impl Page {
    /// The page with this number.
    pub const fn new(index: u32) -> Self {
        Self(index)
    }

    /// The page's number.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// The conditions that a policy works under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// How many pages fit; at least 1.
    pub capacity: usize,
    /// The pipeline depth. Above 0, copies overlap kernels, so misses cost least when they are
    /// spread evenly in time. At 0 only their number matters.
    pub depth: usize,
    /// The seed for any random choice.
    pub seed: u64,
}

impl Setting {
    /// A setting with depth 0 and seed 0.
    pub const fn new(capacity: usize) -> Self {
        Self { capacity, depth: 0, seed: 0 }
    }
}

/// Where a page's bytes belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// Equal for the pages of one buffer, and different for buffers that exist at the same time.
    /// Small buffers that share pages count as one. A trace of ids or addresses is all buffer 0.
    pub buffer: u64,
    /// Pages from the start of that buffer. In a trace it is the id, or the address over the page
    /// size.
    pub offset: u64,
}

impl Origin {
    /// The page that is `offset` pages into `buffer`.
    pub const fn new(buffer: u64, offset: u64) -> Self {
        Self { buffer, offset }
    }
}

/// Chooses which page leaves a full device. Each device has a policy object of its own.
///
/// [`configure`](Self::configure) comes first. Then a request for a resident page is one
/// [`hit`](Self::hit). A request for any other is [`miss`](Self::miss); then, while the device is
/// full, [`victim`](Self::victim) and [`remove`](Self::remove); then [`insert`](Self::insert),
/// unless no room was found. A prefetch makes room in the same way and ends in
/// [`prefetched`](Self::prefetched); the first use of that page is a `hit`.
///
/// Equal calls must give equal answers, or a recording will not replay with the same counts.
///
/// It runs under its manager's lock, as a prefetcher does. A call on that manager or its buffers
/// fails with [`Conflict`](crate::ErrorKind::Conflict), or panics if it has no error to give.
pub trait Policy: Send {
    /// Gives the setting, at the start and whenever the capacity changes. After a cut the engine
    /// asks for victims until the pages fit.
    fn configure(&mut self, _setting: Setting) {}

    /// Says where a page belongs, before the policy hears anything else of it but
    /// [`forget`](Self::forget). It comes again if that changes.
    fn locate(&mut self, _page: Page, _origin: Origin) {}

    /// The request whose [`hit`](Self::hit) or [`miss`](Self::miss) comes next writes the page.
    fn will_write(&mut self, _page: Page) {}

    /// A resident page became dirty, so that evicting it takes a copy, or clean again. Each page
    /// counts as clean from its insertion until this call.
    fn mark_dirty(&mut self, _page: Page, _dirty: bool) {}

    /// A resident page was requested.
    fn hit(&mut self, _page: Page) {}

    /// A page that is not resident was requested.
    fn miss(&mut self, _page: Page) {}

    /// The page became resident.
    fn insert(&mut self, page: Page);

    /// The page became resident ahead of any request.
    fn prefetched(&mut self, page: Page) {
        self.insert(page);
    }

    /// Names a resident page for which `evictable` is true, or `None` if there is none. The page
    /// stays resident until [`remove`](Self::remove) is called.
    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page>;

    /// The page is no longer resident: it was the victim, or left for another reason.
    fn remove(&mut self, page: Page);

    /// The page, which is not resident, was freed. Drop any history of it.
    fn forget(&mut self, _page: Page) {}

    /// Replay will request these pages shortly, so their state is worth having in the cache.
    /// Not part of the stable interface, and it must not change any answer.
    #[doc(hidden)]
    fn warm(&self, _pages: &[Page]) {}

    /// The same a little later, for whatever that state points to.
    #[doc(hidden)]
    fn warm_further(&self, _pages: &[Page]) {}

    /// Replay's loop, which as a method is compiled for each policy. Not part of the stable interface.
    #[doc(hidden)]
    fn serve_demand(&mut self, frames: &mut Frames, block: &[u32], ids: &[u64]) -> Result<Tally> {
        frames.serve(self, block, ids)
    }
}

type Make = fn(&mut Parameters<'_>) -> Result<Box<dyn Policy>>;

const BUILT_IN: &[(&str, Make)] = &[
    ("auto", |_| Ok(Box::<auto::Auto>::default())),
    ("fifo", |_| Ok(Box::<fifo::Fifo>::default())),
    ("lru", |_| Ok(Box::<lru::Lru>::default())),
    ("mru", |_| Ok(Box::<mru::Mru>::default())),
    ("clock", |_| Ok(Box::<clock::Clock>::default())),
    ("sieve", |_| Ok(Box::<sieve::Sieve>::default())),
    ("lfu", |_| Ok(Box::<lfu::Lfu>::default())),
    ("arc", |_| Ok(Box::<arc::Arc>::default())),
    ("lirs", |given| Ok(Box::new(lirs::Lirs::new(given)?))),
    ("s3fifo", |given| Ok(Box::new(s3fifo::S3Fifo::new(given)?))),
    ("random", |_| Ok(Box::<random::Random>::default())),
    ("2q", |given| Ok(Box::new(two_q::TwoQ::new(given)?))),
    ("wtinylfu", |given| Ok(Box::new(wtinylfu::WTinyLfu::new(given)?))),
    ("cflru", |given| Ok(Box::new(cflru::CleanFirstLru::new(given)?))),
];

/// The names of the built-in policies that can run live.
pub fn names() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().map(|(name, _)| *name)
}

/// Makes a built-in policy. Letter case does not matter. Parameters may follow the name, each after
/// a colon: `s3fifo:small=0.2:hits=1`.
pub fn by_name(name: &str) -> Result<Box<dyn Policy>> {
    let mut parts = name.split(':').map(str::trim);
    let bare = parts.next().unwrap_or_default();
    let Some((known, make)) = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(bare))
    else {
        let names = names().collect::<Vec<_>>().join(", ");
        return Err(Error::invalid(format!("unknown policy {name:?}; choose one of {names}")));
    };
    let mut parameters = Parameters::parse(known, parts)?;
    let policy = make(&mut parameters)?;
    parameters.finish().map(|()| policy)
}
