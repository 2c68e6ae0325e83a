//! The rules of virtual and managed memory, through the driver's C functions.
#![allow(clippy::undocumented_unsafe_blocks, reason = "the stand-in checks these calls")]

use std::ffi::{CString, c_void};

use cudarc::driver::CudaContext;
use um_standin::{Code, POISON, session};

const PAGE: u64 = 64 << 10;
const DEVICE: u32 = 1;
const HOST_NUMA: u32 = 3;

/// Calls a driver function by name. All their parameters are integers or pointers.
macro_rules! cu {
    ($name:ident($($arg:expr),*)) => { call(stringify!($name), &[$($arg as u64),*]) };
}

mod capture;
mod ordering;

fn call(name: &str, args: &[u64]) -> Code {
    type Function = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u32;
    let mut words = [0; 11];
    words[..args.len()].copy_from_slice(args);
    let [a, b, c, d, e, f, g, h, i, j, k] = words;
    let name = CString::new(name).unwrap();
    let function = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        std::mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(library, name.as_ptr()))
    };
    Code(function.unwrap()(a, b, c, d, e, f, g, h, i, j, k))
}

#[track_caller]
fn ok(code: Code) {
    assert_eq!(code, Code::SUCCESS);
}

#[track_caller]
fn made(make: impl FnOnce(*mut u64) -> Code) -> u64 {
    let mut out = 0;
    ok(make(&raw mut out));
    out
}

fn handle(location: u32) -> u64 {
    made(|out| cu!(cuMemCreate(out, PAGE, [1, 0, location, 0, 0, 0, 0, 0].as_ptr(), 0)))
}

fn open(address: u64, location: u32) -> Code {
    cu!(cuMemSetAccess(address, PAGE, [location, 0, 3].as_ptr(), 1))
}

fn cpu_can_read(address: u64) -> bool {
    let (_reader, writer) = std::io::pipe().unwrap();
    unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), address as _, 1) == 1 }
}

fn launch_poke(address: u64) {
    ok(poke(address, 0));
}

fn new_stream() -> u64 {
    made(|out| cu!(cuStreamCreate(out, 1)))
}

fn new_event() -> u64 {
    made(|out| cu!(cuEventCreate(out, 0)))
}

fn poke(address: u64, stream: u64) -> Code {
    um_standin::register_kernel("poke", &[8], |launch| launch.write(launch.param(0), &[9u8]));
    let module = made(|out| cu!(cuModuleLoadData(out, c"".as_ptr())));
    let poke = made(|out| cu!(cuModuleGetFunction(out, module, c"poke".as_ptr())));
    cu!(cuLaunchKernel(poke, 1, 1, 1, 1, 1, 1, 0, stream, [&raw const address].as_ptr(), 0))
}

#[test]
fn one_host_handle_shows_at_two_addresses() {
    let driver = session("");
    let _context = CudaContext::new(0).unwrap();
    let (base, memory) = (made(|out| cu!(cuMemAddressReserve(out, 2 * PAGE))), handle(HOST_NUMA));
    for (address, location) in [(base, DEVICE), (base + PAGE, HOST_NUMA)] {
        ok(cu!(cuMemMap(address, PAGE, 0, memory)));
        ok(open(address, location));
    }
    assert!(!cpu_can_read(base));
    let seen = || unsafe { *((base + PAGE) as *const u8) };
    launch_poke(base);
    assert_eq!(seen(), POISON);
    ok(cu!(cuCtxSynchronize()));
    assert_eq!(seen(), 9);

    ok(cu!(cuMemRelease(memory)));
    assert_eq!(driver.pinned_memory().current, PAGE);
    ok(cu!(cuMemUnmap(base, 2 * PAGE)));
    assert!(!cpu_can_read(base + PAGE));
    ok(cu!(cuMemAddressFree(base, 2 * PAGE)));
    assert_eq!(driver.pinned_memory().current, 0);
    driver.assert_clean();
}

#[test]
fn what_the_header_forbids_is_a_violation() {
    let driver = session("version=12000");
    let _context = CudaContext::new(0).unwrap();
    let (base, memory) = (made(|out| cu!(cuMemAddressReserve(out, PAGE))), handle(DEVICE));
    let refused = |code: Code, why: &str| {
        let violations = driver.take_violations().concat();
        assert!(code != Code::SUCCESS && violations.contains(why), "{code:?} {violations}");
    };
    refused(cu!(cuMemMap(base, PAGE, PAGE, memory)), "offset");
    refused(cu!(cuMemsetD8_v2(base, 0, 1)), "not mapped");
    ok(cu!(cuMemMap(base, PAGE, 0, memory)));
    refused(cu!(cuMemMap(base, PAGE, 0, memory)), "already mapped");
    refused(cu!(cuMemsetD8_v2(base, 0, 1)), "cuMemSetAccess");
    ok(open(base, DEVICE));
    ok(cu!(cuMemsetD8_v2(base, 0, 1)));
    refused(cu!(cuMemUnmap(base, PAGE)), "queued work");
    refused(cu!(cuMemUnmap(base, PAGE / 2)), "whole mappings");
    refused(cu!(cuMemAddressFree(base, PAGE)), "still mapped");
    refused(cu!(cuMemAdvise_v2(base, 1, 1, 0)), "does not exist");
    refused(std::thread::spawn(|| cu!(cuCtxSynchronize())).join().unwrap(), "no live context");

    ok(cu!(cuCtxSynchronize()));
    launch_poke(base);
    ok(cu!(cuMemUnmap(base, PAGE)));
    ok(cu!(cuMemMap(base, PAGE, 0, memory)));
    ok(open(base, DEVICE));
    refused(cu!(cuCtxSynchronize()), "remapped");
}

#[test]
fn registrations_do_not_overlap_and_pitched_copies_keep_their_gaps() {
    let driver = session("read_only_register=0");
    let _context = CudaContext::new(0).unwrap();
    let mut host = *b"ab-cd-....";
    let at = host.as_mut_ptr() as u64;
    assert_eq!(cu!(cuMemHostRegister_v2(at, 10, 8)), Code::NOT_SUPPORTED);
    ok(cu!(cuMemHostRegister_v2(at, 10, 0)));
    assert_eq!(cu!(cuMemHostRegister_v2(at + 9, 1, 0)), Code::HOST_MEMORY_ALREADY_REGISTERED);

    let device = made(|out| cu!(cuMemAlloc_v2(out, 4)));
    let rectangle = [0, 0, 1, at, 0, 0, 3, 0, 0, 2, 0, device, 0, 2, 2, 2];
    ok(cu!(cuMemcpy2DAsync_v2(rectangle.as_ptr(), 0)));
    ok(cu!(cuMemcpyDtoH_v2(at + 6, device, 4)));
    assert_eq!(&host, b"ab-cd-abcd");
    ok(cu!(cuMemHostUnregister(at)));
    ok(cu!(cuMemFree_v2(device)));
    driver.assert_clean();
}

#[test]
fn managed_hints_round_outwards_and_discard_poisons() {
    let driver = session("");
    let context = CudaContext::new(0).unwrap();
    let stream = context.new_stream().unwrap();
    let base = made(|out| cu!(cuMemAllocManaged(out, PAGE, 1)));
    let attribute = |which: u32, bytes: u64| {
        made(|out| cu!(cuMemRangeGetAttribute(out, 4, which, base, bytes))) as i32
    };
    ok(cu!(cuMemAdvise(base + 1, 1, 1, 0)));
    assert_eq!([attribute(1, 4096), attribute(1, 4097)], [1, 0]);
    ok(cu!(cuMemPrefetchAsync(base, 8192, 1, 0)));
    assert_eq!([attribute(4, 8192), attribute(4, PAGE)], [1, -2]);
    assert_eq!(driver.calls_of("cuMemPrefetchAsync")[0].args, [base, 8192, 1, 0]);

    unsafe { *(base as *mut u8) = 1 };
    ok(cu!(cuMemDiscardBatchAsync([base + 1].as_ptr(), [1u64].as_ptr(), 1, 0, stream.cu_stream())));
    stream.synchronize().unwrap();
    assert_eq!(unsafe { *(base as *const u8) }, POISON);
}

#[test]
fn without_concurrent_access_kernels_lock_the_cpu_out() {
    let _driver = session("concurrent=0");
    let _context = CudaContext::new(0).unwrap();
    let base = made(|out| cu!(cuMemAllocManaged(out, PAGE, 1)));
    assert_eq!(cu!(cuMemPrefetchAsync(base, PAGE, 0, 0)), Code::INVALID_DEVICE);
    launch_poke(base);
    assert!(!cpu_can_read(base));
    ok(cu!(cuCtxSynchronize()));
    assert_eq!(unsafe { *(base as *const u8) }, 9);
}
