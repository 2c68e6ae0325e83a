//! What a kernel is: a struct of arguments, which the GPU gets as it is, and a
//! function that does the same on the simulator.
//!
//! The structs mirror those in `kernels/*.cu`, field for field. Every field has 64 bits, and an
//! address is valid wherever the kernel runs.

use bytemuck::Pod;

/// The GPU code of every kernel, made by `kernels/build.py`.
pub const PTX: &str = concat!(include_str!("../../kernels/kernels.ptx"), "\0");

/// The threads of a block.
pub const THREADS: u32 = 256;

/// The blocks of a simple kernel that a multiprocessor runs at once, at the least.
pub const RESIDENT_BLOCKS: u64 = 4;

/// The arguments of one launch.
pub trait Kernel: Pod + Send {
    /// Its entry point in [`PTX`].
    const NAME: &'static str;

    /// The entry point for these arguments, if it has several that take the same struct.
    fn name(&self) -> &'static str {
        Self::NAME
    }

    /// How many blocks suit it on a GPU with this many multiprocessors. Any number is correct.
    fn blocks(&self, processors: u64) -> u64;

    /// Runs it on the calling thread.
    ///
    /// # Safety
    ///
    /// Its addresses must be valid and aligned for what their fields describe, and nothing else may
    /// write that memory, or use what the kernel writes, meanwhile.
    unsafe fn simulate(&self);
}

/// Calls [`Kernel::simulate`], compiled for wider vectors where the CPU has them. The order of the
/// operations is fixed in the source, so results do not depend on which version runs.
///
/// # Safety
///
/// As for [`Kernel::simulate`].
pub unsafe fn simulate<K: Kernel>(kernel: &K) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide<K: Kernel>(kernel: &K) {
            // SAFETY: passed on from the caller.
            unsafe { kernel.simulate() }
        }
        // SAFETY: the CPU has AVX2, and the rest is passed on from the caller.
        return unsafe { wide(kernel) };
    }
    // SAFETY: passed on from the caller.
    unsafe { kernel.simulate() }
}

/// # Safety
///
/// `address` must hold `count` values that nothing writes while the result is in use.
pub unsafe fn shared<'a, T: Pod>(address: u64, count: u64) -> &'a [T] {
    // SAFETY: passed on from the caller.
    unsafe { std::slice::from_raw_parts(address as *const T, count as usize) }
}

/// # Safety
///
/// `address` must hold `count` values that nothing else uses while the result is in use.
pub unsafe fn exclusive<'a, T: Pod>(address: u64, count: u64) -> &'a mut [T] {
    // SAFETY: passed on from the caller.
    unsafe { std::slice::from_raw_parts_mut(address as *mut T, count as usize) }
}
