//! Writing for people and for pipes.

use std::io::{self, Write};

use um::{Error, ErrorKind, Result};

/// Writes to stdout. A reader that has gone, such as `head`, is no failure.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::with_source(ErrorKind::Io, "cannot write the output", cause))
        }
        _ => Ok(()),
    }
}

/// Writes one JSON value and a newline to stdout.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string(value).expect("our maps have string keys") + "\n"))
}

/// A time in the unit that suits it.
pub fn duration(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.2} s"),
        1e-3.. => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{:.2} µs", seconds * 1e6),
    }
}

/// Writes to stderr, if anyone is still reading it.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
