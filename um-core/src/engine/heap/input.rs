//! What a program does with its heap, as the engine is told it.

use crate::Access;
use crate::backend::{RegionId, Span};

/// One call on the heap of a program that knows nothing of leases.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeapInput {
    /// An unused region of small buffers becomes the heap. It then takes no other kind of input.
    Begin {
        /// The region.
        region: RegionId,
        /// The most host memory that its pages may take.
        host_limit: u64,
        /// Whether its moves are planned from past launches, and not left to the policy.
        planned: bool,
    },
    /// A block begins, with any content.
    Allocate(Span),
    /// A block ends.
    Free(Span),
    /// A block gets frames and keeps them. Kernels may then use it with no launch that names it.
    Pin(Span),
    /// A kernel or a copy is about to be queued. Until the heap pages, this is only counted.
    Launch {
        /// Stands for the kernel's name.
        key: u64,
        /// What it uses, in the order of its arguments. Ranges may overlap, and bytes in no block
        /// are passed over. [`Access::Overwrite`] does not zero, and the pages that it covers have any
        /// content even if the launch fails.
        uses: Vec<(Span, Access)>,
    },
    /// The launch has been queued.
    End,
    /// How long a launch ran. It is for the cost model, and changes nothing.
    KernelTime {
        /// Which of the launches that ended it was, from 0.
        launch: u64,
        /// Its time on the device.
        nanoseconds: u64,
    },
}
