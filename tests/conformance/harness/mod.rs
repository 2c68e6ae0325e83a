//! What the cases are written with: targets, a rig for each test, kernels and comparisons.

mod disk;
mod hostile;
mod kernels;
mod rig;
mod target;

use std::panic::Location;

use um::{Device, ErrorKind, ManagedSlice, Residence};

pub use self::disk::{Behaviour, Disk};
pub use self::hostile::{Hostile, Random};
pub use self::kernels::{Kernel, checksum};
pub use self::rig::{Rig, watchdog};
pub use self::target::{TARGETS, needs, on_real_card};

pub const FIRST: Device = Device(0);
pub const SECOND: Device = Device(1);
/// The usual budget in pages, which is the least that every back end takes.
pub const FRAMES: usize = 16;

/// An unexpected error, with the line that met it.
pub struct Unexpected(pub String);

impl<E: std::fmt::Debug> From<E> for Unexpected {
    #[track_caller]
    fn from(error: E) -> Self {
        Self(format!("{}: {error:?}", Location::caller()))
    }
}

pub type Outcome<T = ()> = Result<T, Unexpected>;

#[derive(Clone, Copy)]
pub struct Case {
    pub module: &'static str,
    pub name: &'static str,
    pub needs: u32,
    pub run: fn(&Rig) -> Outcome,
}

/// Lists a module's cases, each with what it needs of a target.
macro_rules! cases {
    ($($run:ident: $needs:expr),* $(,)?) => {
        pub const CASES: &[Case] = {
            use $crate::harness::needs::*;
            &[$(Case { module: module_path!(), name: stringify!($run), needs: $needs, run: $run }),*]
        };
    };
}
pub(crate) use cases;

/// Items that differ from each other, from zero and from those of another `salt`.
pub fn pattern(len: usize, salt: u64) -> Vec<u64> {
    let first = (salt + 1) << 40;
    (first..first + len as u64).collect()
}

/// Items that pack well at any page size, and differ from page to page.
pub fn packable(len: usize) -> Vec<u64> {
    (0..len as u64).map(|at| 1 + at % 251).collect()
}

pub fn add_to(items: &mut [u64], amount: u64) {
    items.iter_mut().for_each(|item| *item = item.wrapping_add(amount));
}

#[track_caller]
pub fn assert_same(found: &[u64], expected: &[u64]) {
    if found != expected {
        assert_eq!(found.len(), expected.len(), "the lengths differ");
        let mut wrong = (0..found.len()).filter(|&at| found[at] != expected[at]);
        let at = wrong.next().unwrap_or_default();
        let (found, expected, more) = (found[at], expected[at], wrong.count());
        panic!("item {at} is {found:#x}, not {expected:#x}, and {more} later ones are wrong");
    }
}

#[track_caller]
pub fn assert_holds(buffer: &ManagedSlice<u64>, expected: &[u64]) {
    assert_same(&buffer.read(..).unwrap(), expected);
}

/// Checks the kind of an error, and that its message has these words.
#[track_caller]
pub fn assert_fails<T>(result: um::Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("it succeeded, and should give {kind:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// How many pages of the buffer have this residence on the first device.
pub fn pages_that_are(residence: Residence, buffer: &ManagedSlice<u64>) -> usize {
    buffer.residency(FIRST).unwrap().iter().filter(|page| **page == residence).count()
}
