//! The `um` command as a library, so that the executable and the Python package run the same code.
//! It has no public interface.

mod commands;
mod device;
mod harness;
mod output;
#[cfg(test)]
mod standin_tests;
mod workloads;

use std::ffi::OsString;

use clap::Parser;

/// Runs the command with these arguments, of which the first is its name, and gives its exit status.
#[doc(hidden)]
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match commands::Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    match commands::run(cli.command) {
        Ok(status) => status,
        Err(error) => {
            output::note(&format!("um: {error}\n"));
            if error.is_bad_input() { 2 } else { 1 }
        }
    }
}
