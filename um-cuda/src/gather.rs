//! Gathers, by the kernels of `kernels/gather.cu`.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::CUstream;
use um_core::Result;
use um_core::backend::Gather;

use crate::context::Context;
use crate::driver::cu;
use crate::kernels::{Ptx, THREADS};

static PTX: Ptx = {
    let text = concat!(include_str!("../kernels/kernels.ptx"), "\0");
    let Ok(code) = CStr::from_bytes_with_nul(text.as_bytes()) else { panic!("PTX has no NUL") };
    Ptx(code)
};

/// Fewer picks than this are not worth three more launches.
const LEAST_SORTED: u64 = 256;
/// Rows this long are read as fast in any order.
const LONG_ROW_BYTES: u64 = 64 << 10;
/// One block adds the buckets up.
const MAX_BUCKETS: u64 = 1 << 16;
/// Copying more picks than this on the host takes longer than waiting for their upload.
const MAX_COPIED: usize = 1 << 17;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    table: u64,
    carried: u64,
    to: u64,
    row_bytes: u64,
    unit: u64,
    picks: u64,
    count: u64,
    order: u64,
    starts: u64,
    buckets: u64,
    shift: u64,
}

/// # Safety
///
/// As for [`Queue::gather`](um_core::backend::Queue::gather), and `stream` is of `context`.
pub(crate) unsafe fn queue(context: &Context, stream: CUstream, job: &Gather) -> Result<()> {
    let _current = context.enter()?;
    let Gather { table, table_rows, row_bytes, picks, to, scratch, .. } = *job;
    let count = picks.len() as u64;
    // Rows are carried only where those that are not lie on the device, and need no order.
    let sorts = count >= LEAST_SORTED && row_bytes < LONG_ROW_BYTES && job.carried.is_empty();
    let shift = table_rows.div_ceil(count.min(MAX_BUCKETS)).next_power_of_two().ilog2();
    let arguments = Arguments {
        table,
        carried: scratch + 16 * count,
        to,
        row_bytes,
        unit: 1 << (table | to | row_bytes | 16).trailing_zeros(),
        picks: scratch,
        count,
        order: if sorts { scratch + 8 * count } else { 0 },
        starts: scratch + 12 * count,
        buckets: ((table_rows - 1) >> shift) + 1,
        shift: shift.into(),
    };
    // SAFETY: the scratch has room for both. The driver reads pageable memory before it returns.
    let upload = |to: u64, bytes: &[u8]| unsafe {
        cu!(cuMemcpyAsync(to, bytes.as_ptr() as u64, bytes.len(), stream))
    };
    if !job.carried.is_empty() {
        upload(arguments.carried, job.carried)?;
    }
    // The caller's list may be in pinned memory, which the driver reads only later.
    if picks.len() <= MAX_COPIED {
        let pageable = Vec::from(picks);
        upload(arguments.picks, bytemuck::cast_slice(&pageable))?;
    } else {
        upload(arguments.picks, bytemuck::cast_slice(picks))?;
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(stream)) }?;
    }

    // SAFETY: the caller vouches for the addresses, and there are no more buckets than picks.
    let launch = |name, threads: u64| unsafe {
        context.kernels.launch(&PTX, name, threads.div_ceil(THREADS.into()), arguments, stream)
    };
    if sorts {
        launch(c"um_gather_count", count)?;
        launch(c"um_gather_scan", 1)?;
        launch(c"um_gather_place", count)?;
    }
    launch(c"um_gather_copy", count * row_bytes / arguments.unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ptx_takes_the_struct_that_we_pass() {
        let parameter = format!("_param_0[{}]", size_of::<Arguments>());
        assert_eq!(PTX.0.to_str().unwrap().matches(&parameter).count(), 4);
    }
}
