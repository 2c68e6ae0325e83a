//! Replay of a trace. Each file imports only those on later lines of this list:
//!
//! - `plan` settles the settings against the trace, and carries them out.
//! - `settings` is the builder, and `study` plays the further runs of a report.
//! - `workload` chooses how to play each run.
//! - `demand` and `engine` play one; `requests` and `recording` hold a trace for many, and
//!   `launches` makes a recording of a program's text.
//! - `run` describes one run, and `spool` keeps bytes.

mod demand;
mod engine;
mod launches;
mod plan;
mod recording;
mod requests;
mod run;
mod settings;
mod sizes;
mod spool;
mod study;
#[cfg(test)]
mod tests;
mod workload;

pub use run::policy_names;
pub use settings::Replay;
