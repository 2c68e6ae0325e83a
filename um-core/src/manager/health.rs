//! Whether the device is gone. Once one call has found that, every later one reports it.

use std::sync::OnceLock;

use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Health(OnceLock<Error>);

impl Health {
    /// Passes a result through, and remembers if it says that the device is gone.
    pub fn watch<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error) = &result
            && error.kind() == ErrorKind::DeviceLost
        {
            self.0.get_or_init(|| error.clone());
        }
        result
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}
