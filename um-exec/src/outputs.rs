//! The files of `--record` and `--stats`.
//!
//! The command leaves them blank. The first process to use the GPU takes them, and each other one
//! adds its id to their names. A process keeps its [`Claim`] on what it took, and fills it before it ends.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use serde_json::json;
use um::{Builder, Claim, Device, Error, ErrorKind, Manager, Result, Stats};

use crate::{Counts, Settings, Waited};

/// One process's files.
pub struct Outputs {
    record: Option<Arc<Claim>>,
    stats: Option<Claim>,
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    let message = format!("cannot write {}", path.display());
    move |cause| Error::with_source(ErrorKind::InvalidInput, message.clone(), cause)
}

/// The statistics of a run that never used the GPU.
fn blank_stats() -> String {
    format!("{}\n", json!({ "stats": Counts::from(Stats::default()) }))
}

/// The emptied file. `None` if another process has it, or has filled it.
fn take_blank(path: &Path, blank: &str) -> io::Result<Option<Claim>> {
    let Some(claim) = Claim::take(path)? else { return Ok(None) };
    let unused = Claim::is_stream(path)
        || path.metadata()?.len() == blank.len() as u64 && fs::read(path)? == blank.as_bytes();
    unused.then(|| claim.clear().map(|()| claim)).transpose()
}

/// One that another run is writing stays that run's.
fn leave_blank(path: &Path, blank: &str) -> io::Result<()> {
    let Some(claim) = Claim::take(path)? else { return Ok(()) };
    claim.clear()?;
    (&claim).write_all(blank.as_bytes())
}

impl Settings {
    /// Leaves the files blank, which also shows that they can be written.
    pub(crate) fn clear_outputs(&self) -> Result<()> {
        for (path, blank) in [(&self.record, String::new()), (&self.stats, blank_stats())] {
            if let Some(path) = path.as_ref().map(Path::new).filter(|path| !Claim::is_stream(path))
            {
                leave_blank(path, &blank).map_err(unwritable(path))?;
            }
        }
        Ok(())
    }

    /// Takes this process's files.
    pub fn claim_outputs(&self) -> Result<Outputs> {
        let mut refusals = 0;
        loop {
            let take = |path: &Option<OsString>, blank: &str| -> Result<_> {
                let Some(path) = path else { return Ok(Some(None)) };
                let name = Claim::name(path.as_ref(), "", refusals);
                let taken = take_blank(&name, if refusals == 0 { blank } else { "" });
                Ok(taken.map_err(unwritable(&name))?.map(Some))
            };
            if let Some(stats) = take(&self.stats, &blank_stats())?
                && let Some(record) = take(&self.record, "")?
            {
                return Ok(Outputs { record: record.map(Arc::new), stats });
            }
            refusals += 1;
        }
    }
}

impl Outputs {
    /// Has the manager record to this process's file, if one is wanted.
    pub fn recorded(&self, builder: Builder) -> Builder {
        match &self.record {
            Some(record) => builder.record_to(record.clone()),
            None => builder,
        }
    }

    /// Ends the recording and writes the statistics.
    pub fn finish(self, manager: &Manager, peak_bytes: u64) -> Result<()> {
        let recorded = manager.finish_recording();
        if let Some(claim) = self.stats {
            let report = json!({
                "budget_bytes": manager.budget(Device(0))?,
                "page_bytes": manager.page_size(),
                "data_bytes": peak_bytes,
                "stats": Counts::from(manager.stats()),
                "waits": Waited::from(manager.waits()),
            });
            (&claim)
                .write_all(format!("{report}\n").as_bytes())
                .map_err(unwritable(claim.path()))?;
        }
        recorded
    }
}
