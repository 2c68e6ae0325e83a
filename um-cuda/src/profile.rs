//! NVTX ranges, which show in Nsight Systems.

use std::fmt::Arguments;
use std::marker::PhantomData;

/// A range on this thread's stack, until it is dropped.
///
/// The `nvtx` crate's own guard cuts the profiler's 64-bit range id to 32 bits, and so may end a
/// range that does not exist. Pushing and popping needs no id.
pub(crate) struct Profiled(PhantomData<*const ()>);

impl Profiled {
    pub fn new(name: Arguments<'_>) -> Self {
        nvtx::range_push!("{name}");
        Self(PhantomData)
    }
}

impl Drop for Profiled {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}
