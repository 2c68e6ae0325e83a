//! Choosing the file of a recording, and never one that is being written.
//!
//! A process that finds its file [claimed](Claim), such as a child that has inherited `UM_RECORD`,
//! adds its own number to the name.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use um_core::host::ProcessLock;

use crate::{Claim, Error, ErrorKind, Result};

/// Where a builder was told to record.
#[derive(Debug)]
pub enum Target {
    Path(PathBuf),
    Claimed(Arc<Claim>),
}

/// An empty file to record to.
pub struct Recording(Arc<Claim>);

impl Write for Recording {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self.0).flush()
    }
}

/// The files of one process.
#[derive(Default)]
struct Own {
    process: u32,
    claims: Vec<Weak<Claim>>,
    /// For `UM_RECORD`: its value, the name that this process got, and how many managers used it.
    variable: Option<(OsString, PathBuf, usize)>,
    /// Keeps that first file from later children after its recording has ended.
    first: Option<Arc<Claim>>,
}

static OWN: ProcessLock<Own> = ProcessLock::new();

/// The file for `target`, or else for `UM_RECORD` if that is set.
pub fn create(target: Option<Target>) -> Result<Option<Recording>> {
    let mut own = OWN.write();
    if own.process != std::process::id() {
        *own = Own { process: std::process::id(), ..Own::default() };
    }
    let claim = match (target, std::env::var_os("UM_RECORD")) {
        (Some(Target::Claimed(claim)), _) => claim,
        (Some(Target::Path(path)), _) => own.claim_named(&path)?,
        (None, Some(value)) if !value.is_empty() => own.claim_for_variable(value)?,
        (None, _) => return Ok(None),
    };
    claim.clear().map_err(|cause| uncreatable(claim.path(), cause))?;
    Ok(Some(Recording(claim)))
}

impl Own {
    /// Under another name, the program would go on to read its earlier run for this one.
    fn claim_named(&mut self, path: &Path) -> Result<Arc<Claim>> {
        let ended = |first: &&Arc<Claim>| Arc::strong_count(first) == 1 && first.locks(path);
        if let Some(first) = self.first.as_ref().filter(ended) {
            return Ok(first.clone());
        }
        if self.claims.iter().filter_map(Weak::upgrade).any(|claim| claim.locks(path)) {
            move_aside(path).map_err(|cause| uncreatable(path, cause))?;
        }
        self.claim(path)
    }

    fn claim_for_variable(&mut self, value: OsString) -> Result<Arc<Claim>> {
        let (first, earlier) = match self.variable.take() {
            Some((same, first, earlier)) if same == value => (first, earlier),
            other => (value.clone().into(), other.map_or(0, |(.., earlier)| earlier)),
        };
        self.variable = Some((value.clone(), first.clone(), earlier + 1));
        if earlier > 0 {
            let mut name = first.into_os_string();
            name.push(format!(".{}", earlier + 1));
            return self.claim(name.as_ref());
        }
        let claim = self.claim(&first)?;
        self.variable = Some((value, claim.path().into(), 1));
        // The reader of a pipe waits for it to be closed.
        self.first = (!Claim::is_stream(&first)).then(|| claim.clone());
        Ok(claim)
    }

    fn claim(&mut self, path: &Path) -> Result<Arc<Claim>> {
        self.claims.retain(|claim| claim.strong_count() > 0);
        let mut refusals = 0;
        loop {
            let name = Claim::name(path, "pid", refusals);
            if let Some(claim) = Claim::take(&name).map_err(|cause| uncreatable(&name, cause))? {
                let claim = Arc::new(claim);
                self.claims.push(Arc::downgrade(&claim));
                return Ok(claim);
            }
            refusals += 1;
        }
    }
}

/// Gives a live recording a name with this process's number, where it goes on.
fn move_aside(path: &Path) -> io::Result<()> {
    let path = path.canonicalize()?;
    let mut names = (1..).map(|refusals| Claim::name(&path, "pid", refusals));
    let free = names.find(|name| name.symlink_metadata().is_err());
    free.map_or(Ok(()), |free| std::fs::rename(&path, free))
}

fn uncreatable(path: &Path, cause: io::Error) -> Error {
    let message = format!("cannot create the recording {}", path.display());
    Error::with_source(ErrorKind::InvalidInput, message, cause)
}
