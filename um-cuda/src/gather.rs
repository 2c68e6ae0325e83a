//! Gathers, by the kernels of `kernels/gather.cu`.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::CUstream;
use um_core::Result;
use um_core::backend::Gather;

use crate::context::Context;
use crate::driver::{cu, twice};
use crate::kernels::{Ptx, THREADS};
use crate::stream::Lane;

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
/// One pick in this many is in the first part of a longer list.
const FIRST_SHARE: usize = 4;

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
pub(crate) unsafe fn queue(context: &Arc<Context>, stream: CUstream, job: &Gather) -> Result<()> {
    let _current = context.enter()?;
    let count = job.picks.len();
    // SAFETY: the scratch has room for both lists. The driver reads pageable memory before it returns.
    let upload = |offset: usize, bytes: &[u8], stream| unsafe {
        cu!(cuMemcpyAsync(job.scratch + offset as u64, bytes.as_ptr() as u64, bytes.len(), stream))
    };
    if !job.carried.is_empty() {
        upload(16 * count, job.carried, stream)?;
    }
    // The caller's list may be in pinned memory, which the driver reads only later.
    if count <= MAX_COPIED {
        upload(0, bytemuck::cast_slice(&Vec::from(job.picks)), stream)?;
        // SAFETY: passed on from the caller.
        return unsafe { queue_part(context, stream, job, 0..count) };
    }
    // A long list goes in two parts, the second while the rows of the first are being read.
    let (beside, first) = (Lane::new(context)?, count / FIRST_SHARE);
    // SAFETY: the stream is live. Once it is idle, so is the scratch.
    unsafe { cu!(cuStreamSynchronize(stream)) }?;
    [0..first, first..count].into_iter().try_for_each(|part| {
        upload(8 * part.start, bytemuck::cast_slice(&job.picks[part.clone()]), beside.raw())?;
        twice(|| beside.synchronize())?;
        // SAFETY: passed on from the caller.
        unsafe { queue_part(context, stream, job, part) }
    })
}

/// # Safety
///
/// As for [`queue`], and these picks come to the scratch before the stream's later work.
unsafe fn queue_part(
    context: &Context,
    stream: CUstream,
    job: &Gather,
    part: Range<usize>,
) -> Result<()> {
    let Gather { table, table_rows, row_bytes, to, scratch, .. } = *job;
    let [all, first, count] = [job.picks.len(), part.start, part.len()].map(|n| n as u64);
    // Rows are carried only where those that are not lie on the device, and need no order.
    let sorts = count >= LEAST_SORTED && row_bytes < LONG_ROW_BYTES && job.carried.is_empty();
    let shift = table_rows.div_ceil(count.min(MAX_BUCKETS)).next_power_of_two().ilog2();
    let arguments = Arguments {
        table,
        carried: scratch + 16 * all,
        to: to + first * row_bytes,
        row_bytes,
        unit: 1 << (table | to | row_bytes | 16).trailing_zeros(),
        picks: scratch + 8 * first,
        count,
        order: if sorts { scratch + 8 * all + 4 * first } else { 0 },
        starts: scratch + 12 * all + 4 * first,
        buckets: ((table_rows - 1) >> shift) + 1,
        shift: shift.into(),
    };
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
