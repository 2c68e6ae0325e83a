//! Our own kernels, loaded into a context at their first use.

use std::ffi::CStr;
use std::ptr::null_mut;

use bytemuck::Pod;
use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};
use parking_lot::Mutex;
use um_core::Result;

use crate::driver::{cu, twice};

/// The threads of a block.
pub(crate) const THREADS: u32 = 256;

/// The code of some kernels.
pub(crate) struct Ptx(pub &'static CStr);

/// What one context has loaded. That context is current in every call.
#[derive(Default)]
pub(crate) struct Kernels(Mutex<Vec<(&'static Ptx, usize)>>);

/// A kernel of a context that has not been dropped.
#[derive(Clone, Copy)]
pub(crate) struct Function(usize);

impl Function {
    /// # Safety
    ///
    /// As for [`Kernels::launch`].
    pub unsafe fn launch<A: Pod>(
        self,
        blocks: u64,
        mut arguments: A,
        stream: CUstream,
    ) -> Result<()> {
        let (kernel, blocks) = (self.0 as CUfunction, blocks.min(i32::MAX as u64) as u32);
        let mut list = [(&raw mut arguments).cast()];
        let list = list.as_mut_ptr();
        // SAFETY: passed on from the caller.
        unsafe {
            cu!(cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, list, null_mut()))
        }
    }
}

impl Kernels {
    pub fn function(&self, ptx: &'static Ptx, name: &CStr) -> Result<Function> {
        let mut modules = self.0.lock();
        let known = modules.iter().find(|(known, _)| std::ptr::eq(*known, ptx));
        let mut module = known.map_or(null_mut(), |(_, module)| *module as CUmodule);
        if module.is_null() {
            // SAFETY: the code ends with a NUL, and the pointer is to a local.
            unsafe { cu!(cuModuleLoadData(&mut module, ptx.0.as_ptr().cast())) }?;
            modules.push((ptx, module as usize));
        }
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the pointer is to a local.
        unsafe { cu!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }
            .map(|()| Function(function as usize))
    }

    /// Queues a kernel on as many blocks as a grid can have, up to `blocks`.
    ///
    /// # Safety
    ///
    /// `arguments` must be the kernel's one parameter, and valid for it on this stream.
    pub unsafe fn launch<A: Pod>(
        &self,
        ptx: &'static Ptx,
        name: &CStr,
        blocks: u64,
        arguments: A,
        stream: CUstream,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.function(ptx, name)?.launch(blocks, arguments, stream) }
    }

    /// Its kernels must have ended.
    pub fn unload(&self) {
        for (_, module) in self.0.lock().drain(..) {
            // SAFETY: we loaded it, and its functions are not kept.
            let _ = twice(|| unsafe { cu!(cuModuleUnload(module as CUmodule)) });
        }
    }
}
