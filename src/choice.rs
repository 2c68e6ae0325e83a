//! The back ends by name, and the choice among them.

use std::fmt;
use std::str::FromStr;

use um_core::backend;
use um_sim::{SimBackend, SimOptions};

use crate::{Error, ErrorKind, Result};

/// A back end to ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// `cuda` where it can start, and otherwise `sim`. Never `cuda-managed`.
    #[default]
    Auto,
    /// The simulator: real page faults and copies on the CPU, with closures as kernels.
    Sim,
    /// A GPU, with plain device memory mapped under stable addresses.
    Cuda,
    /// A GPU, with CUDA managed memory.
    CudaManaged,
}

const NAMES: [(&str, Backend); 4] = [
    ("auto", Backend::Auto),
    ("sim", Backend::Sim),
    ("cuda", Backend::Cuda),
    ("cuda-managed", Backend::CudaManaged),
];

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        known.map(|(_, backend)| *backend).ok_or_else(|| {
            let names = NAMES.map(|(name, _)| name).join(", ");
            Error::invalid(format!("unknown back end {name:?}; choose one of {names}"))
        })
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(_, backend)| backend == self).map_or("", |(name, _)| name))
    }
}

/// An opened back end, and why `auto` passed over the GPU if it did.
pub(crate) type Opened = (Box<dyn backend::Backend>, Option<Error>);

impl Backend {
    pub(crate) fn open(self, ordinals: &[usize], sim: SimOptions) -> Result<Opened> {
        let opened: Box<dyn backend::Backend> = match self {
            Self::Auto => {
                return match Self::Cuda.open(ordinals, sim.clone()) {
                    Err(why) if why.kind() == ErrorKind::Unavailable => {
                        Ok((Self::Sim.open(ordinals, sim)?.0, Some(why)))
                    }
                    other => other,
                };
            }
            Self::Sim => Box::new(SimBackend::new(sim.devices(ordinals.len()))?),
            Self::Cuda => Box::new(um_cuda::CudaBackend::new(ordinals)?),
            Self::CudaManaged => Box::new(um_cuda::ManagedBackend::new(ordinals)?),
        };
        Ok((opened, None))
    }
}
