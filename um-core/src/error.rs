//! The one error type of every um crate.

use std::fmt;
use std::sync::Arc;

/// The result of a fallible um call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or the content of a file is not acceptable.
    InvalidInput,
    /// A range lies outside its buffer.
    OutOfBounds,
    /// The range is under an open lease or view that excludes this use.
    Conflict,
    /// The buffer cannot be written.
    ReadOnly,
    /// The budget, or the card, cannot hold what must be on the device.
    OutOfDeviceMemory,
    /// A limit on host memory, pinned memory or mappings was reached.
    OutOfHostMemory,
    /// The back end cannot start on this machine.
    Unavailable,
    /// The back end or the platform lacks this operation.
    Unsupported,
    /// A driver or system call failed. The data is intact, and the call can be repeated.
    Driver,
    /// The device context is gone. Every later call reports this too.
    DeviceLost,
    /// A file could not be read or written, or changed while it backed a buffer.
    Io,
    /// A policy or prefetcher supplied by the user failed.
    Policy,
    /// A simulator kernel panicked.
    Kernel,
}

/// A failure: its [`ErrorKind`], a message that names the operation and the numbers, and its cause.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error with no underlying cause.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), source: None }))
    }

    /// An error caused by `source`, whose text is appended to the message.
    pub fn with_source(
        kind: ErrorKind,
        message: impl fmt::Display,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        let message = format!("{message}: {source}");
        Self(Arc::new(Details { kind, message, source: Some(Box::new(source)) }))
    }

    /// Shorthand for an [`ErrorKind::InvalidInput`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the caller asked for something wrong, or for more than the limits allow.
    pub fn is_bad_input(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind(),
            InvalidInput | OutOfBounds | ReadOnly | OutOfDeviceMemory | OutOfHostMemory
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
