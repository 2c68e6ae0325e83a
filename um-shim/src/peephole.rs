//! Small reads of device memory, by a kernel.
//!
//! The device has one engine for copies to the host, and a copy waits there for all the write-backs
//! that are queued. A program that reads one number would stand still for tens of milliseconds.

use std::ffi::CStr;
use std::ptr::null;

use crate::abi::{Address, Handle, Outcome};
use crate::driver::{self, ask};
use crate::reach::WINDOW;

/// The most that it reads at once.
pub const MOST_BYTES: u64 = WINDOW;
const THREADS: u32 = 256;

/// One thread for each byte.
const KERNEL: &CStr = c".version 6.0
.target sm_50
.address_size 64
.visible .entry um_read(.param .u64 to, .param .u64 from, .param .u64 bytes) {
    .reg .pred past;
    .reg .b16 byte;
    .reg .b32 block, size, thread;
    .reg .b64 at, end, source, target;
    mov.u32 block, %ctaid.x;
    mov.u32 size, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, size, thread;
    cvt.u64.u32 at, thread;
    ld.param.u64 end, [bytes];
    setp.ge.u64 past, at, end;
    @past ret;
    ld.param.u64 source, [from];
    ld.param.u64 target, [to];
    add.u64 source, source, at;
    add.u64 target, target, at;
    ld.global.u8 byte, [source];
    st.global.u8 [target], byte;
    ret;
}";

/// It belongs to the context that was current when it was made, and ends with it.
#[derive(Clone, Copy)]
pub struct Peephole {
    function: Handle,
    /// Pinned memory, for reads that end in pageable memory.
    landing: Address,
}

impl Peephole {
    pub fn new() -> Outcome<Self> {
        let module = ask!(|out| cuModuleLoadData(out, KERNEL.as_ptr()))?;
        let function = ask!(|out| cuModuleGetFunction(out, module, c"um_read".as_ptr()))?;
        Ok(Self { function, landing: ask!(|out| cuMemHostAlloc(out, MOST_BYTES, 0))? })
    }

    /// Queues a copy of at most [`MOST_BYTES`].
    ///
    /// # Safety
    ///
    /// Kernels on the stream can use both ranges.
    pub unsafe fn queue(&self, to: Address, from: Address, bytes: u64, stream: Handle) -> Outcome {
        let arguments = [&raw const to, &raw const from, &raw const bytes];
        let blocks = (bytes as u32).div_ceil(THREADS);
        // SAFETY: those are the kernel's arguments, and the caller vouches for the ranges.
        unsafe {
            driver::cuLaunchKernel(
                self.function,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                arguments.as_ptr(),
                null(),
            )
        }
    }

    /// Copies at most [`MOST_BYTES`] after the stream's work so far, and waits for that.
    ///
    /// # Safety
    ///
    /// The host can write `to`, and kernels on the stream can read `from`.
    pub unsafe fn read(&self, to: Address, from: Address, bytes: u64, stream: Handle) -> Outcome {
        // SAFETY: the caller's promise. The landing is large enough, and the lock keeps it ours.
        unsafe {
            self.queue(self.landing, from, bytes, stream)?;
            driver::synchronize(stream)?;
            std::ptr::copy_nonoverlapping(self.landing as *const u8, to as *mut u8, bytes as usize);
        }
        Ok(())
    }
}
