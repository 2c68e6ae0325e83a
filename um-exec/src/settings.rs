//! The command's flags, which reach the program and its children in one environment variable.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use um::{Backend, Builder, Error, ErrorKind, Result};

pub(crate) const VARIABLE: &str = "UM_EXEC";

/// How a program is paged. The fields are the flags of `um exec`.
#[derive(Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Settings {
    pub budget: Option<u64>,
    pub host_limit: Option<u64>,
    pub managed: bool,
    pub policy: Option<String>,
    /// An absolute path, as is `stats`.
    pub record: Option<OsString>,
    pub stats: Option<OsString>,
    pub check: bool,
    pub touches_all: Vec<String>,
    /// The id of the process that the command became.
    pub first_process: u32,
}

impl Settings {
    /// Those that `um exec` left for this process.
    pub fn inherited() -> Result<Self> {
        serde_json::from_str(&std::env::var(VARIABLE).unwrap_or_default()).map_err(|cause| {
            let message = format!("the variable {VARIABLE} was removed or changed");
            Error::with_source(ErrorKind::InvalidInput, message, cause)
        })
    }

    /// The manager's settings for a device, with no recording.
    pub fn builder(&self, ordinal: usize) -> Builder {
        let backend = if self.managed { Backend::CudaManaged } else { Backend::Cuda };
        let mut builder = Builder::new().backend(backend).devices([ordinal]);
        if let Some(bytes) = self.budget {
            builder = builder.budget(bytes);
        }
        if let Some(bytes) = self.host_limit {
            builder = builder.host_limit(bytes);
        }
        if let Some(name) = &self.policy {
            builder = builder.policy(name);
        }
        builder
    }
}
