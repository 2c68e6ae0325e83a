//! The driver's calls: [`table`] says what is done about each, and the other modules do it.

mod allocation;
mod contexts;
mod copies;
mod launches;
mod lookup;
mod queries;
mod table;

use crate::abi::{Code, Handle, LEGACY_STREAM, Outcome, PER_THREAD_STREAM};
use crate::process;

/// One call that the program has made.
pub struct Call<'a> {
    pub name: &'static str,
    per_thread: bool,
    real: &'a dyn Fn() -> Code,
}

impl Call<'_> {
    /// Makes the call on the driver, as it came.
    pub fn pass(&self) -> Outcome {
        (self.real)().result()
    }

    /// The stream that a handle means in this call.
    pub fn stream(&self, handle: Handle) -> Handle {
        match handle {
            0 if self.per_thread => PER_THREAD_STREAM,
            0 => LEGACY_STREAM,
            _ => handle,
        }
    }

    /// Passes the call on, and takes note of it if it succeeds. The lock is held over both, so
    /// that no other thread comes to use a handle or an address in between.
    fn then(&self, note: impl FnOnce(&mut process::Process)) -> Outcome {
        let mut process = process::lock();
        self.pass().map(|()| _ = process.as_deref_mut().map(note))
    }

    fn refuse(&self, why: &str) -> Outcome {
        if let Some(mut process) = process::lock() {
            process.notes.say_once(self.name, format_args!("{} is refused: {why}", self.name));
        }
        Err(Code::NOT_SUPPORTED)
    }
}
