//! Buffers larger than the GPU, paged under a hard budget and a policy of your choice.

#[cfg(doctest)]
mod borrowing;
mod builder;
mod choice;
mod dataset;
mod global;
mod host;

pub use builder::Builder;
pub use choice::Backend;
pub use dataset::{Dataset, Element};
pub use global::{StaticBuffer, global, set_global};
pub use um_core::{
    Access, Advice, Chunks, ChunksMut, Device, Error, ErrorKind, Event, EventKind, Lease, LeaseMut,
    Location, ManagedBuffer, ManagedSlice, Manager, Pitched, Request, RequestMut, Requests,
    Residence, Result, SharedBuffer, Stats, Stream, SubSlice, SubSliceMut, View, ViewMut,
    format_size, parse_size, policy, prefetch,
};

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

    pub use um_cuda::{
        CudaLease, CudaLeaseMut, IntoCuda, RangeAttributes, cudarc, cudarc_stream,
        range_attributes, warm_up, wrap_stream,
    };
}
