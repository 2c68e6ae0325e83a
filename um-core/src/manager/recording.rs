//! A manager's recording, if it has one. A failed write ends the recording, not the run.

use std::io::{self, Write};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::shared::Shared;
use crate::host::ProcessLock;
use crate::record::{Header, Writer};
use crate::{Error, ErrorKind, Result};

type Output = Box<dyn Write + Send>;

pub(super) struct Recording(io::Result<Option<Writer<Output>>>);

impl Recording {
    pub fn start(out: Option<Output>, header: &Header) -> Result<Self> {
        let writer = out.map(|out| Writer::new(out, header)).transpose();
        Ok(Self(Ok(writer.map_err(unwritable)?)))
    }

    pub fn is_on(&self) -> bool {
        matches!(self.0, Ok(Some(_)))
    }

    pub fn write(&mut self, call: impl FnOnce(&mut Writer<Output>) -> io::Result<()>) {
        if let Ok(Some(writer)) = &mut self.0
            && let Err(cause) = call(writer)
        {
            tracing::warn!(%cause, "the recording has stopped");
            self.0 = Err(cause);
        }
    }

    pub fn finish(&mut self) -> Result<()> {
        let writer = std::mem::replace(&mut self.0, Ok(None));
        let finished = writer.and_then(|writer| writer.map(Writer::finish).transpose());
        finished.map(drop).map_err(unwritable)
    }
}

/// The managers that record. One in a `static`, or held by a thread that is still running, is never
/// dropped.
static RECORDING: ProcessLock<Vec<Weak<Shared>>> = ProcessLock::new();

pub(super) fn finish_at_exit(shared: &Arc<Shared>) {
    // Unlike a handler from `atexit`, it runs after the program's own, which may still use a manager.
    #[used]
    #[unsafe(link_section = ".fini_array.00101")]
    static AT_EXIT: extern "C" fn() = finish_all;

    if shared.state.lock().recording.is_on() {
        // The linker of a static library takes only what is referred to.
        std::hint::black_box(&AT_EXIT);
        let mut all = RECORDING.write();
        all.retain(|manager| manager.strong_count() > 0);
        all.push(Arc::downgrade(shared));
    }
}

extern "C" fn finish_all() {
    let all = std::mem::take(&mut *RECORDING.write());
    for shared in all.iter().filter_map(Weak::upgrade) {
        // The lock may be this very thread's, if a policy has called `exit`.
        if shared.backend.check_process().is_ok()
            && let Some(mut state) = shared.state.try_lock_for(Duration::from_secs(5))
            && let Err(error) = state.recording.finish()
        {
            let _ = writeln!(io::stderr(), "um: {error}");
        }
    }
}

fn unwritable(cause: io::Error) -> Error {
    Error::with_source(ErrorKind::Io, "cannot write the recording", cause)
}
