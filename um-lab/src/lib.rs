//! The policy lab of um: replays a trace under any policy and budget, and models the time that a
//! card would take.
//!
//! ```
//! use um_lab::{Capacity, Replay, Trace};
//!
//! // Three passes over 100 pages, with room for 80.
//! let trace = Trace::from_pages((0..300).map(|n| n % 100));
//! let results =
//!     Replay::new().policy("lru").policy("belady").capacity(Capacity::Pages(80)).run(trace)?;
//! let misses: Vec<u64> = results.outcomes.iter().map(|outcome| outcome.misses).collect();
//! assert_eq!(misses, [300, 140]);
//! # Ok::<(), um_lab::Error>(())
//! ```
//!
//! [`Error`], [`policy`] and [`prefetch`] are the same items as in the `um` crate, so one policy
//! serves for replay and for a live manager.

#![forbid(unsafe_code)]

mod belady;
mod capacity;
mod cost;
mod nvidia;
mod outcome;
mod program;
mod replay;
mod report;
mod script;
mod trace;
mod warm_up;

pub use capacity::Capacity;
pub use cost::CostModel;
pub use outcome::{Outcome, Results};
pub use replay::{Replay, policy_names};
pub use trace::{Format, Trace};
pub use um_core::{Error, ErrorKind, Result, policy, prefetch};
pub use warm_up::WarmUp;
