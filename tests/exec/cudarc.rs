//! A program written for cudarc alone: 256 MiB of slices, on two streams.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

const SLICES: u64 = 32;
const WORDS: u64 = 1 << 20;
const PASSES: u64 = 3;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::new(0)?;
    let streams = [context.new_stream()?, context.new_stream()?];
    let kernels = Ptx::from_src(include_str!("../conformance/harness/kernels.ptx"));
    let add = context.load_module(kernels)?.load_function("test_add")?;

    let words = |slice: u64, added: u64| {
        (0..WORDS).map(|at| slice * WORDS + at + added).collect::<Vec<_>>()
    };
    let slices = (0..SLICES).map(|slice| streams[0].clone_htod(&words(slice, 0)));
    let mut slices = slices.collect::<Result<Vec<_>, _>>()?;
    for pass in 0..PASSES as usize {
        for (number, slice) in slices.iter_mut().enumerate() {
            let stream = &streams[(number + pass) % 2];
            let mut next = stream.alloc_zeros::<u64>(WORDS as usize)?;
            let mut launch = stream.launch_builder(&add);
            launch.arg(&mut next).arg(&*slice).arg(&WORDS).arg(&1u64);
            // SAFETY: those are the kernel's parameters, and both slices have that many words.
            unsafe { launch.launch(LaunchConfig::for_num_elems(WORDS as u32)) }?;
            *slice = next;
        }
    }
    for (number, slice) in (0..).zip(&slices) {
        assert!(streams[0].clone_dtoh(slice)? == words(number, PASSES), "slice {number} is wrong");
    }
    println!("ok");
    Ok(())
}
