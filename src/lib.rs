//! Buffers larger than the GPU, paged under a hard budget and a policy of your choice.
//!
//! A [`Builder`] makes a [`Manager`], which owns the budget and makes each [`ManagedBuffer`]. Host
//! code uses a buffer through a [`View`], and a kernel through a [`Lease`]; [`ManagedSlice`] has the
//! methods for both. Kernels are launched with [`cuda`] on a GPU, and with [`sim`] anywhere.
//!
//! ```
//! let manager = um::Builder::new().backend(um::Backend::Sim).budget(1 << 20).build()?;
//! let stream = manager.stream()?;
//! let mut data = manager.alloc::<u32>(1 << 19)?; // twice the budget
//!
//! for chunk in data.chunks_mut(1, &stream)? {
//!     um::sim::launch(&stream, &mut chunk?, |items| items.fill(7))?;
//! }
//! assert_eq!(data.read(..)?[1000], 7);
//! # Ok::<(), um::Error>(())
//! ```
//!
//! `docs/guide.md` in the repository is the user's guide.

#[cfg(doctest)]
mod borrowing;
mod builder;
mod choice;
mod claim;
mod dataset;
mod global;
mod recordings;

pub use builder::Builder;
#[doc(no_inline)]
pub use bytemuck::{Pod, Zeroable};
pub use choice::Backend;
// For `um exec`.
#[doc(hidden)]
pub use claim::Claim;
pub use dataset::{Dataset, Element};
pub use global::{StaticBuffer, global, set_global};
// For the bindings.
#[doc(hidden)]
pub use um_core::host::{Process, ProcessLock, available as host_room, vec_for};
// For the C and Python bindings. No public signature has it.
#[doc(hidden)]
pub use um_core::Access;
pub use um_core::{
    Advice, Chunks, ChunksMut, Device, Error, ErrorKind, Event, EventKind, Lease, LeaseMut,
    Location, ManagedBuffer, ManagedSlice, Manager, Pack, Pitched, Request, RequestMut, Requests,
    Residence, Result, SharedBuffer, Stats, Stream, SubSlice, SubSliceMut, View, ViewMut, Waits,
    format_size, parse_size, policy, prefetch,
};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../docs/host.md")]
struct Host;

/// The simulator's kernels and settings.
pub mod sim {
    #[cfg(doctest)]
    #[doc = include_str!("../docs/simulator.md")]
    struct Guide;

    pub use um_sim::{KernelArgs, SimOptions, launch};
}

/// Using leases and streams with cudarc.
pub mod cuda {
    #[cfg(doctest)]
    #[doc = include_str!("../docs/porting.md")]
    struct Porting;

    #[doc(hidden)]
    pub use um_cuda::safely;
    pub use um_cuda::{
        CudaLease, CudaLeaseMut, IntoCuda, RangeAttributes, cudarc, cudarc_stream,
        range_attributes, warm_up, wrap_stream,
    };
}
