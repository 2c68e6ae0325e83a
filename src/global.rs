//! A process-wide manager, and buffers in `static` items: CUDA's `__managed__` variables.

use std::sync::OnceLock;

use bytemuck::Pod;
use um_core::host::ProcessLock;

use crate::{Builder, Error, Manager, Result, SharedBuffer};

static GLOBAL: Once<Manager> = Once::new();

/// The process-wide manager. Unless [`set_global`] came first, the first call makes it with the
/// default settings and the environment's. Nothing else in um uses it but [`StaticBuffer`].
pub fn global() -> Result<&'static Manager> {
    GLOBAL.get_or_try(|| Builder::new().build())
}

/// Makes `manager` the process-wide one. It fails if there is one already.
pub fn set_global(manager: Manager) -> Result<()> {
    if *GLOBAL.get_or_try(|| Ok(manager.clone()))? == manager {
        return Ok(());
    }
    Err(Error::invalid("the global manager already exists; set it before its first use"))
}

/// A buffer of zeros for a `static` item. It is allocated from the [`global`] manager at first use.
///
/// ```
/// static COUNTS: um::StaticBuffer<u32> = um::StaticBuffer::new(256);
///
/// # um::set_global(um::Builder::new().backend(um::Backend::Sim).build()?)?;
/// COUNTS.get()?.write(..)?[7] += 1;
/// assert_eq!(COUNTS.get()?.read(7..8)?[0], 1);
/// # Ok::<(), um::Error>(())
/// ```
#[derive(Debug)]
pub struct StaticBuffer<T> {
    len: usize,
    buffer: Once<SharedBuffer<T>>,
}

impl<T: Pod> StaticBuffer<T> {
    /// Declares `len` items.
    pub const fn new(len: usize) -> Self {
        Self { len, buffer: Once::new() }
    }

    /// The buffer. After a failure, the next call tries again.
    pub fn get(&self) -> Result<&SharedBuffer<T>> {
        self.buffer.get_or_try(|| Ok(global()?.alloc(self.len)?.into_shared()))
    }
}

/// A `OnceLock` whose initialiser can fail, and runs on one thread at a time.
#[derive(Debug)]
struct Once<T>(OnceLock<T>, ProcessLock<()>);

impl<T> Once<T> {
    const fn new() -> Self {
        Self(OnceLock::new(), ProcessLock::new())
    }

    fn get_or_try(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        if let Some(made) = self.0.get() {
            return Ok(made);
        }
        let _making = self.1.write();
        self.0.get().map_or_else(|| make().map(|made| self.0.get_or_init(|| made)), Ok)
    }
}
