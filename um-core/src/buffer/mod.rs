//! Typed buffers, and the views and leases through which they are used.

mod allocation;
mod chunks;
mod host_copy;
mod lease;
mod owned;
mod picked;
mod rows;
mod shared;
mod slice;
mod stream_copy;
mod view;

pub use chunks::{Chunks, ChunksMut};
pub use lease::{Lease, LeaseMut, Request, RequestMut, Requests};
pub use owned::ManagedBuffer;
pub use shared::SharedBuffer;
pub use slice::{ManagedSlice, SubSlice, SubSliceMut};
pub use stream_copy::Pitched;
pub use view::{View, ViewMut};

use crate::Result;

/// A vector of zeros, or an error where the allocator would end the process.
fn zeroed_vec<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| crate::host::refused((len * size_of::<T>()) as u64, "a copy"))
}
