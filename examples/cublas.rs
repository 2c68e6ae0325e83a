//! A cudarc kernel and cuBLAS on a matrix of twice the budget, checked against the same calls on plain
//! device memory. It needs a GPU with twice the budget free, and cuBLAS.
//!
//! `cargo run --release --example cublas [BUDGET]`, where the default is 1GiB.
//!
//! A CUDA 12 build of cudarc opens `libcublas.so` or `libcublas.so.12`. Where `$DIR` has only
//! `libcublas.so.13`: `ln -s $DIR/libcublas.so.13 libcublas.so; export LD_LIBRARY_PATH=$PWD:$DIR`.

use std::error::Error;
use std::ops::Range;
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use um::cuda::IntoCuda;
use um::{Backend, Builder, Manager, format_size};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// `if (i < n) x[i] += 1`, with one thread for each `i`.
const ADD_ONE: &str = "
.version 6.0
.target sm_50
.address_size 64
.visible .entry add_one(.param .u64 x, .param .u32 n)
{
    .reg .pred %past;
    .reg .u32 %block, %width, %thread, %i, %n;
    .reg .u64 %x, %offset;
    .reg .f32 %value;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %i, %block, %width, %thread;
    ld.param.u32 %n, [n];
    setp.ge.u32 %past, %i, %n;
    @%past bra END;
    ld.param.u64 %x, [x];
    cvta.to.global.u64 %x, %x;
    mul.wide.u32 %offset, %i, 4;
    add.u64 %x, %x, %offset;
    ld.global.f32 %value, [%x];
    add.f32 %value, %value, 0f3F800000;
    st.global.f32 [%x], %value;
END:
    ret;
}
";

/// The row lengths of `x` and of `y`.
const WIDTH: usize = 1024;
const OUTPUTS: usize = 8;
/// How many chunks each pass has. One chunk is a lease of twice the budget, part of it in place.
const PASSES: [usize; 4] = [64, 64, 64, 1];

struct Gpu {
    stream: Arc<CudaStream>,
    add_one: CudaFunction,
    blas: CudaBlas,
}

/// `x += 1; y += x * w`. It is a macro to show that the same text takes cudarc's slices and leases.
macro_rules! step {
    ($gpu:expr, $x:ident, $w:ident, $y:ident) => {{
        let (len, (m, k)) = ($x.len() as u32, (OUTPUTS as i32, WIDTH as i32));
        // cuBLAS reads by columns, so to it this is y' += w' * x'.
        let shape = GemmConfig {
            transa: CUBLAS_OP_N,
            transb: CUBLAS_OP_N,
            m,
            n: ($x.len() / WIDTH) as i32,
            k,
            alpha: 1.0f32,
            lda: m,
            ldb: k,
            beta: 1.0,
            ldc: m,
        };
        let mut launch = $gpu.stream.launch_builder(&$gpu.add_one);
        // SAFETY: the arguments are the kernel's, and it stays below `len`.
        unsafe { launch.arg(&mut $x).arg(&len).launch(LaunchConfig::for_num_elems(len)) }?;
        // SAFETY: the shapes are those of the slices.
        unsafe { $gpu.blas.gemm(shape, &$w, &$x, &mut $y) }?;
    }};
}

/// The items of `x` and of `y` in each step.
fn steps(rows: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    PASSES.into_iter().flat_map(move |chunks| {
        (0..chunks).map(move |chunk| {
            let (start, end) = (rows * chunk / chunks, rows * (chunk + 1) / chunks);
            (start * WIDTH..end * WIDTH, start * OUTPUTS..end * OUTPUTS)
        })
    })
}

fn resident(gpu: &Gpu, x: &[f32], w: &[f32]) -> Result<[Vec<f32>; 2]> {
    let rows = x.len() / WIDTH;
    let (mut x, w) = (gpu.stream.clone_htod(x)?, gpu.stream.clone_htod(w)?);
    let mut y = gpu.stream.alloc_zeros::<f32>(rows * OUTPUTS)?;
    for (inputs, outputs) in steps(rows) {
        let (mut x, mut y) = (x.slice_mut(inputs), y.slice_mut(outputs));
        step!(gpu, x, w, y);
    }
    let results = [gpu.stream.clone_dtoh(&x)?, gpu.stream.clone_dtoh(&y)?];
    gpu.stream.synchronize()?;
    Ok(results)
}

fn paged(gpu: &Gpu, manager: &Manager, x: &[f32], w: &[f32]) -> Result<[Vec<f32>; 2]> {
    let rows = x.len() / WIDTH;
    let stream = um::cuda::wrap_stream(manager, &gpu.stream)?;
    let (mut x, w) = (manager.alloc_from_slice(x)?, manager.alloc_from_slice(w)?);
    let mut y = manager.alloc::<f32>(rows * OUTPUTS)?;
    for (inputs, outputs) in steps(rows) {
        let ranges = (x.request_mut(inputs), w.request(..), y.request_mut(outputs));
        let (x, w, y) = manager.lease(ranges, &stream)?;
        let (mut x, w, mut y) = (x.into_cuda()?, w.into_cuda()?, y.into_cuda()?);
        step!(gpu, x, w, y);
    }
    Ok([x.to_vec()?, y.to_vec()?])
}

/// Whole numbers from -8 to 7, so that every sum is exact in whatever order cuBLAS takes it.
fn small_numbers(len: usize) -> Vec<f32> {
    let mix = |i: u64| (i.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32).pow(2) >> 28 & 15;
    (0..len as u64).map(|i| mix(i) as f32 - 8.0).collect()
}

/// One item of `y`, by the CPU.
fn expected(x: &[f32], w: &[f32], index: usize) -> f32 {
    let (row, column) = (&x[index / OUTPUTS * WIDTH..][..WIDTH], index % OUTPUTS);
    let term = |added: usize, i: usize| (row[i] + added as f32) * w[i * OUTPUTS + column];
    (1..=PASSES.len()).flat_map(|added| (0..WIDTH).map(move |i| term(added, i))).sum()
}

/// Runs both ways, and fails unless they agree.
pub fn compare(budget: u64) -> Result<um::Stats> {
    if !(1 << 20..=3 << 30).contains(&budget) {
        return Err("the budget must be from 1MiB to 3GiB".into());
    }
    // This comes first because it reports a missing driver, where cudarc would panic.
    let manager = Builder::new().backend(Backend::Cuda).budget(budget).build()?;
    // SAFETY: this only tries to load the library.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        return Err(
            "cannot load libcublas.so or libcublas.so.12; see the top of this example".into()
        );
    }
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let add_one = context.load_module(ADD_ONE.into())?.load_function("add_one")?;
    let gpu = Gpu { blas: CudaBlas::new(stream.clone())?, stream, add_one };

    let rows = 2 * budget as usize / (WIDTH * size_of::<f32>());
    let (x, w) = (small_numbers(rows * WIDTH), small_numbers(WIDTH * OUTPUTS));
    let plain = resident(&gpu, &x, &w)?;
    if (0..rows * OUTPUTS).step_by(1009).any(|i| plain[1][i] != expected(&x, &w, i)) {
        return Err("the all-resident result is not the CPU's".into());
    }
    if paged(&gpu, &manager, &x, &w)? != plain {
        return Err("the paged result is not the all-resident one".into());
    }
    Ok(manager.stats())
}

fn main() -> Result<()> {
    let budget = um::parse_size(std::env::args().nth(1).as_deref().unwrap_or("1GiB"))?;
    let stats = compare(budget)?;
    let [data, peak, inward] =
        [2 * budget, stats.peak_resident_bytes, stats.bytes_to_device].map(format_size);
    println!("{data} in at most {peak} of device memory matches the all-resident result");
    println!(
        "{inward} copied in, {} evictions, {} pages in place",
        stats.evictions, stats.in_place_maps
    );
    Ok(())
}
