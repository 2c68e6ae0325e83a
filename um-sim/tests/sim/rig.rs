//! Managers, pointers and policies for the tests.

use std::sync::Arc;

use um_core::policy::{Page, Policy};
use um_core::{Choice, Config, ManagedSlice, Manager, Stream};
use um_sim::{SimBackend, SimOptions, launch};

pub const PAGE: usize = 64 << 10;
/// The `u64`s in a page.
pub const WORDS: usize = PAGE / 8;
pub const FRAMES: usize = 16;

/// How the simulator tells the sides, and reads and writes, apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Keys,
    Flips,
    Portable,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Keys, Self::Flips, Self::Portable];

    pub fn options(self) -> SimOptions {
        let options = SimOptions::default().protection_keys(self == Self::Keys);
        if self == Self::Portable { options.portable_faults() } else { options }
    }

    pub fn is_available(self) -> bool {
        self.options().uses_protection_keys() == (self == Self::Keys)
    }

    pub fn manager(self) -> Manager {
        manager(self.options(), config())
    }
}

/// The least budget, with plain demand paging.
pub fn config() -> Config {
    Config {
        budget: Some((FRAMES * PAGE) as u64),
        page_bytes: Some(PAGE as u64),
        policy: Choice::named("lru"),
        prefetch: Choice::named("none"),
        depth: 0,
        ..Config::default()
    }
}

pub fn with_policy<P: Policy + 'static>(make: impl Fn() -> P + Send + Sync + 'static) -> Config {
    let make = Arc::new(move || Box::new(make()) as Box<dyn Policy>);
    Config { policy: Choice { name: "test".into(), make: Some(make) }, ..config() }
}

pub fn manager(options: SimOptions, config: Config) -> Manager {
    Manager::new(Box::new(SimBackend::new(options).unwrap()), config).unwrap()
}

/// Runs a kernel with no lease, and gives its result.
pub fn on<T: Send + 'static>(stream: &Stream, kernel: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = std::sync::mpsc::channel();
    launch(stream, (), move |()| sender.send(kernel()).unwrap()).unwrap();
    stream.synchronize().unwrap();
    result.recv().unwrap()
}

/// A unified address. Tests keep its buffer alive and their accesses in order.
#[derive(Clone, Copy)]
pub struct Raw(pub usize);

impl Raw {
    pub fn of(buffer: &ManagedSlice<u64>) -> Self {
        Self(buffer.unified_ptr().unwrap() as usize)
    }

    pub fn at(self, index: usize) -> *mut u64 {
        (self.0 + 8 * index) as *mut u64
    }

    pub fn get(self, index: usize) -> u64 {
        // SAFETY: see the type.
        unsafe { self.at(index).read_volatile() }
    }

    pub fn set(self, index: usize, value: u64) {
        // SAFETY: see the type.
        unsafe { self.at(index).write_volatile(value) }
    }
}

/// Evicts the newest page that it may, and calls `on_insert` for each page.
pub struct Newest<F = fn()> {
    order: Vec<Page>,
    on_insert: F,
}

impl<F> Newest<F> {
    pub fn calling(on_insert: F) -> Self {
        Self { order: Vec::new(), on_insert }
    }
}

impl<F: FnMut() + Send> Policy for Newest<F> {
    fn insert(&mut self, page: Page) {
        (self.on_insert)();
        self.order.push(page);
    }

    fn victim(&mut self, evictable: &dyn Fn(Page) -> bool) -> Option<Page> {
        self.order.iter().rev().copied().find(|page| evictable(*page))
    }

    fn remove(&mut self, page: Page) {
        self.order.retain(|other| *other != page);
    }
}
