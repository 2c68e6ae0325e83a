//! The `cuda-managed` back end, on the stand-in driver and never on a real one.

mod data;
mod hints;
mod placement;
mod platforms;

use std::ffi::c_void;

use um::cuda::cudarc::driver::{result, sys};
use um::{Backend, Builder, ManagedBuffer, Manager, Stream};
use um_standin::Session;

const PAGE: usize = 64 << 10;

/// Opens the stand-in, and makes sure that it is the driver that cudarc calls.
fn driver(settings: &str) -> Session {
    let session = um_standin::session(settings);
    // SAFETY: the symbol is only looked up.
    assert!(unsafe { sys::culib().get::<*const c_void>(b"um_standin_marker") }.is_ok());
    um_standin::register_kernel("increment", &[8, 8], |launch| {
        let address = launch.param(0);
        let bytes = launch.read::<u8>(address, launch.param(1))?;
        launch.write(address, &bytes.iter().map(|byte| byte.wrapping_add(1)).collect::<Vec<_>>())
    });
    session
}

/// Textbook paging, so that the calls can be foreseen.
fn builder(frames: usize) -> Builder {
    let builder = Builder::new().backend(Backend::CudaManaged).page_size(PAGE as u64);
    builder.budget((frames * PAGE) as u64).policy("lru").prefetch("none").depth(0)
}

/// A buffer of ones, written by the host.
fn ones(manager: &Manager, pages: usize) -> ManagedBuffer<u8> {
    manager.alloc_from_slice(&vec![1; pages * PAGE]).unwrap()
}

fn pages(range: std::ops::Range<usize>) -> std::ops::Range<usize> {
    range.start * PAGE..range.end * PAGE
}

/// Queues a kernel that adds 1 to each byte.
fn increment(stream: &Stream, mut address: *mut u8, mut bytes: usize) {
    let stream = um::cuda::cudarc_stream(stream).unwrap();
    stream.context().bind_to_thread().unwrap();
    let params = &mut [(&raw mut address).cast(), (&raw mut bytes).cast()];
    // SAFETY: the stand-in checks every access of the kernel, and keeps it after its module goes.
    unsafe {
        let module = result::module::load_data(c"".as_ptr().cast()).unwrap();
        let kernel = result::module::get_function(module, c"increment".into()).unwrap();
        result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, stream.cu_stream(), params).unwrap();
        result::module::unload(module).unwrap();
    }
}

fn increment_pages(buffer: &mut ManagedBuffer<u8>, range: std::ops::Range<usize>, stream: &Stream) {
    let mut lease = buffer.lease_mut(pages(range), stream).unwrap();
    increment(stream, lease.as_mut_ptr(), lease.len());
}

#[track_caller]
fn assert_all(bytes: &[u8], value: u8) {
    assert_eq!(bytes.iter().enumerate().find(|(_, byte)| **byte != value), None);
}

/// The hints given since the last call, with ranges in pages of `buffer`.
fn hints(driver: &Session, buffer: &ManagedBuffer<u8>) -> Vec<String> {
    buffer.manager().synchronize().unwrap();
    hints_at(driver, buffer.device_ptr(um::Device(0)).unwrap() as u64)
}

fn hints_at(driver: &Session, base: u64) -> Vec<String> {
    let range = |address: u64, bytes: u64| {
        let page = |address: u64| (address - base) as f64 / PAGE as f64;
        format!("{}..{}", page(address), page(address + bytes))
    };
    let place =
        |word: u64| if word as u32 == 1 { format!("gpu{}", word >> 32) } else { "host".into() };
    let describe = |call: &um_standin::Call| {
        Some(match (call.name, &call.args[..]) {
            ("cuMemPrefetchAsync_v2", &[at, bytes, to, ..]) => {
                format!("{} to {}", range(at, bytes), place(to))
            }
            ("cuMemPrefetchBatchAsync", args) => {
                let ranges: Vec<_> = args[8..].chunks(3).map(|e| range(e[0], e[1])).collect();
                format!("{} to {}", ranges.join(" and "), place(args[10]))
            }
            ("cuMemDiscardBatchAsync", &[.., at, bytes]) => format!("{} discard", range(at, bytes)),
            ("cuMemsetD8Async", &[at, 0, bytes, _]) => format!("{} zero", range(at, bytes)),
            ("cuMemAdvise_v2", &[at, bytes, advice, whom]) => {
                let advice = match advice {
                    1 => "+read-mostly".into(),
                    2 => "-read-mostly".into(),
                    3 => format!("+preferred {}", place(whom)),
                    4 => "-preferred".into(),
                    5 => format!("+accessed-by {}", place(whom)),
                    _ => format!("-accessed-by {}", place(whom)),
                };
                format!("{} {advice}", range(at, bytes))
            }
            _ => return None,
        })
    };
    let hints = driver.calls().iter().filter_map(describe).collect();
    driver.clear_calls();
    hints
}
