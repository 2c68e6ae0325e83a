//! The suite's kernels, for the simulator, the stand-in driver and a real card.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Once;
use std::time::Duration;

use cudarc::driver::{CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg};
use parking_lot::Mutex;
use um::{Error, ErrorKind, Result, Stream};

const NAMES: [&str; 3] = ["test_add", "test_checksum", "test_delay"];

/// Each takes a destination, a source, a length and an amount.
#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    /// Each item of the destination becomes the source's plus the amount. They may be the same.
    Add,
    /// The destination's one item becomes the [`checksum`] of the source.
    Checksum,
    /// Holds up the stream for the amount in microseconds. The stand-in defers all work anyway.
    Delay,
}

/// It changes if any one item does, or if two change places.
pub fn checksum(items: &[u64]) -> u64 {
    let weighted = items.iter().zip((1u64..).step_by(2));
    weighted.fold(0, |sum, (item, weight)| item.wrapping_mul(weight).wrapping_add(sum))
}

pub fn register_with_stand_in() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let source = |at: &um_standin::Launch| at.read::<u64>(at.param(1), at.param(2));
        um_standin::register_kernel(NAMES[0], &[8; 4], move |launch| {
            let mut items = source(launch)?;
            super::add_to(&mut items, launch.param(3));
            launch.write(launch.param(0), &items)
        });
        um_standin::register_kernel(NAMES[1], &[8; 4], move |launch| {
            launch.write(launch.param(0), &[checksum(&source(launch)?)])
        });
        um_standin::register_kernel(NAMES[2], &[8; 4], |_| Ok(()));
    });
}

/// The loaded kernels of each CUDA context.
#[derive(Default)]
pub struct Kernels(Mutex<HashMap<usize, Vec<CudaFunction>>>);

impl Kernels {
    pub fn unload(&self) {
        self.0.lock().clear();
    }

    pub fn function(&self, kernel: Kernel, on: &CudaStream) -> Result<CudaFunction, DriverError> {
        let mut loaded = self.0.lock();
        let functions = match loaded.entry(on.context().cu_ctx() as usize) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let module = on.context().load_module(include_str!("kernels.ptx").into())?;
                let functions = NAMES.iter().map(|name| module.load_function(name));
                new.insert(functions.collect::<Result<_, _>>()?)
            }
        };
        Ok(functions[kernel as usize].clone())
    }

    /// # Safety
    ///
    /// Work on `stream` must have the right to read the source and write the destination.
    pub unsafe fn launch(&self, kernel: Kernel, stream: &Stream, args: [u64; 4]) -> Result<()> {
        let Ok(stream) = um::cuda::cudarc_stream(stream) else {
            // SAFETY: the caller's promise.
            return um::sim::launch(stream, (), move |()| unsafe { simulate(kernel, args) });
        };
        let (blocks, threads) = match kernel {
            Kernel::Add => (args[2].div_ceil(1024).clamp(1, 256) as u32, 1024),
            Kernel::Checksum => (1, 1024),
            Kernel::Delay => (1, 1),
        };
        let shape = LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim: (threads, 1, 1),
            shared_mem_bytes: 0,
        };
        let launched = self.function(kernel, &stream).and_then(|function| {
            let mut launch = stream.launch_builder(&function);
            let [to, from, len, amount] = &args;
            // SAFETY: the caller's promise, and these are the parameters of every kernel.
            unsafe { launch.arg(to).arg(from).arg(len).arg(amount).launch(shape) }
        });
        launched.map(drop).map_err(|cause| Error::new(ErrorKind::Driver, format!("{:?}", cause.0)))
    }
}

/// # Safety
///
/// As for [`Kernels::launch`].
unsafe fn simulate(kernel: Kernel, [to, from, len, amount]: [u64; 4]) {
    let (to, from, len) = (to as *mut u64, from as *const u64, len as usize);
    // SAFETY: the caller's promise.
    unsafe {
        match kernel {
            Kernel::Add => {
                std::ptr::copy(from, to, len);
                super::add_to(std::slice::from_raw_parts_mut(to, len), amount);
            }
            Kernel::Checksum => *to = checksum(std::slice::from_raw_parts(from, len)),
            Kernel::Delay => std::thread::sleep(Duration::from_micros(amount)),
        }
    }
}
