//! Every call of the driver that takes or gives a device address, and what is done about it.
//!
//! A row has the call's name for `cuGetProcAddress` and the CUDA version that brought this form,
//! then the exported symbol, with that of the per-thread form after a slash. Forms from before CUDA
//! 3.2 have 32-bit addresses, which are never ours. `tests/exec/test_calls.py` holds this file
//! against `cuda.h`.
//!
//! These are passed on as they are:
//! - They take host memory, code or handles: `cuModuleLoadData`, `cuModuleLoadDataEx`,
//!   `cuModuleLoadFatBinary`, `cuLinkCreate`, `cuLinkAddData`, `cuLinkAddFile`, `cuLinkComplete`,
//!   `cuLibraryLoadData`, `cuLibraryLoadFromFile`, `cuLibraryGetUnifiedFunction`, `cuMemcpyHtoA`,
//!   `cuMemcpyAtoH`, `cuMemcpyHtoAAsync`, `cuMemcpyAtoHAsync`, `cuMemHostGetFlags`,
//!   `cuMemHostGetDevicePointer`, `cuLaunchHostFunc`, `cuStreamAddCallback`, `cuUserObjectCreate`,
//!   `cuGetExportTable`, `cuDeviceGetNvSciSyncAttributes`, `cuDeviceRegisterAsyncNotification`,
//!   `cuMemExportToShareableHandle`, `cuMemImportFromShareableHandle`,
//!   `cuMemPoolExportToShareableHandle`, `cuMemPoolImportFromShareableHandle`,
//!   `cuLogicalEndpointExport`, `cuLogicalEndpointImport`, `cuLogsRegisterCallback`,
//!   `cuCoredumpGetAttribute`, `cuCoredumpGetAttributeGlobal`, `cuCoredumpSetAttribute`,
//!   `cuCoredumpSetAttributeGlobal`, `cuCoredumpRegisterStartCallback`,
//!   `cuCoredumpRegisterCompleteCallback`, `cuDeviceGetGraphMemAttribute`,
//!   `cuDeviceSetGraphMemAttribute`.
//! - Their structures hold the host's or the system's handles: `cuCheckpointProcessCheckpoint`,
//!   `cuCheckpointProcessRestore`, `cuGraphAddExternalSemaphoresSignalNode`,
//!   `cuGraphAddExternalSemaphoresWaitNode`, `cuGraphAddHostNode`,
//!   `cuGraphExecExternalSemaphoresSignalNodeSetParams`,
//!   `cuGraphExecExternalSemaphoresWaitNodeSetParams`, `cuGraphExecHostNodeSetParams`,
//!   `cuGraphExternalSemaphoresSignalNodeGetParams`,
//!   `cuGraphExternalSemaphoresSignalNodeSetParams`, `cuGraphExternalSemaphoresWaitNodeGetParams`,
//!   `cuGraphExternalSemaphoresWaitNodeSetParams`, `cuGraphHostNodeGetParams`,
//!   `cuGraphHostNodeSetParams`, `cuImportExternalMemory`, `cuImportExternalSemaphore`,
//!   `cuMemCreate`, `cuMemGetAllocationGranularity`, `cuMemGetAllocationPropertiesFromHandle`,
//!   `cuSignalExternalSemaphoresAsync`, `cuWaitExternalSemaphoresAsync`.
//! - Their address is a hint for the cache: `cuGraphKernelNodeGetAttribute`,
//!   `cuGraphKernelNodeSetAttribute`, `cuOccupancyMaxActiveClusters`,
//!   `cuOccupancyMaxPotentialClusterSize`, `cuStreamGetAttribute`, `cuStreamSetAttribute`.
//! - Their memory is the driver's, and stays on the device: `cuModuleGetGlobal`,
//!   `cuLibraryGetGlobal`, `cuLibraryGetManaged`, `cuIpcOpenMemHandle`, `cuIpcCloseMemHandle`,
//!   `cuMemPoolImportPointer`, `cuExternalMemoryGetMappedBuffer`,
//!   `cuGraphicsResourceGetMappedPointer`, `cuGraphAddMemAllocNode`, `cuGraphAddMemFreeNode`,
//!   `cuSurfObjectCreate` (surfaces are on arrays).
//! - They are for managed memory, and the driver refuses any other: `cuMemPrefetchAsync`,
//!   `cuMemAdvise`, `cuMemRangeGetAttribute`, `cuMemRangeGetAttributes`, `cuStreamAttachMemAsync`,
//!   `cuMemPrefetchBatchAsync`, `cuMemDiscardBatchAsync`, `cuMemDiscardAndPrefetchBatchAsync`.
//! - Their addresses are found when they are used: `cuGraphAddKernelNode`,
//!   `cuGraphKernelNodeSetParams`, `cuParamSetv`, and tensor maps, which hold the address as it
//!   is: `cuTensorMapEncodeTiled`, `cuTensorMapEncodeIm2col`, `cuTensorMapEncodeIm2colWide`,
//!   `cuTensorMapReplaceAddress`.
//! - They give back what the program set: `cuGraphKernelNodeGetParams`,
//!   `cuGraphMemcpyNodeGetParams`, `cuGraphMemsetNodeGetParams`, `cuGraphBatchMemOpNodeGetParams`,
//!   `cuGraphMemAllocNodeGetParams`, `cuGraphMemFreeNodeGetParams`, `cuGraphNodeGetParams`,
//!   `cuTexRefGetAddress`, `cuTexObjectGetResourceDesc`, `cuSurfObjectGetResourceDesc`.

use std::ffi::c_char;

use um_core::program::Use::{Read, Write};

use super::contexts::{self, change_capture, relaxed};
use super::lookup::{self, Form};
use super::queries::{self, unless_paged};
use super::{Call, allocation, copies, launches};
use crate::abi::*;
use crate::reach::{Holder, Node};

/// The table has every form up to this CUDA version.
pub const NEWEST_VERSION: i32 = 13050;

const SHARED: &str = "paged memory cannot be shared with other processes or devices";
const MAPPED: &str = "um maps that address itself";

macro_rules! export {
    ($call:ident, $real:ident, $name:ident, $symbol:ident, $per_thread:literal,
     ($($argument:ident: $type:ty),*), $handle:expr) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables)]
        unsafe extern "C" fn $symbol($($argument: $type),*) -> Code {
            let $real = crate::driver::real!($symbol($($type),*));
            // SAFETY: the program keeps to the driver's rules for this call, and each handler needs
            // no more than that.
            let outcome: Outcome = unsafe {
                let real = || $real($($argument),*);
                let $call = &Call { name: stringify!($name), per_thread: $per_thread, real: &real };
                $handle
            };
            outcome.err().unwrap_or(Code::SUCCESS)
        }
    };
}

/// In each row's handler, the two names stand for the [`Call`] and for the driver's function.
macro_rules! calls {
    ($call:ident, $real:ident; $($name:ident $since:literal $symbol:ident $(/ $per_thread:ident)?
     ($($arguments:tt)*) => $handle:expr;)*) => {
        calls!(@each $call, $real; $($name $symbol [$($per_thread)?] ($($arguments)*) $handle;)*);
        pub const FORMS: &[Form] = &[$(Form {
            name: stringify!($name),
            since: $since,
            functions: &[|| $symbol as *const () as usize $(, || $per_thread as *const () as usize)?],
        }),*];
    };
    (@each $call:ident, $real:ident;
     $($name:ident $symbol:ident [$($per_thread:ident)?] $arguments:tt $handle:expr;)*) => {$(
        export!($call, $real, $name, $symbol, false, $arguments, $handle);
        $(export!($call, $real, $name, $per_thread, true, $arguments, $handle);)?
    )*};
}

calls! {
    call, real;

    // Finding the calls, and the ends of things.
    cuGetProcAddress 11030 cuGetProcAddress(name: *const c_char, out: *mut usize, version: i32, flags: u64)
        => lookup::find(call, name, out, version, flags);
    cuGetProcAddress 12000 cuGetProcAddress_v2(name: *const c_char, out: *mut usize, version: i32, flags: u64, status: usize)
        => lookup::find(call, name, out, version, flags);
    cuInit 2000 cuInit(flags: u32) => contexts::init(call);
    cuCtxDestroy 2000 cuCtxDestroy(context: Handle) => contexts::destroy_context(call, context);
    cuCtxDestroy 4000 cuCtxDestroy_v2(context: Handle) => contexts::destroy_context(call, context);
    cuGreenCtxDestroy 12040 cuGreenCtxDestroy(green: Handle) => contexts::destroy_green_context(call, green);
    cuDevicePrimaryCtxReset 7000 cuDevicePrimaryCtxReset(device: i32) => contexts::reset_device(call, device);
    cuDevicePrimaryCtxReset 11000 cuDevicePrimaryCtxReset_v2(device: i32) => contexts::reset_device(call, device);
    cuDevicePrimaryCtxRelease 7000 cuDevicePrimaryCtxRelease(device: i32) => contexts::release_device(call, device);
    cuDevicePrimaryCtxRelease 11000 cuDevicePrimaryCtxRelease_v2(device: i32) => contexts::release_device(call, device);
    cuCtxEnablePeerAccess 4000 cuCtxEnablePeerAccess(peer: Handle, flags: u32) => contexts::enable_peer(call);
    cuStreamDestroy 2000 cuStreamDestroy(stream: Handle) => contexts::destroy_stream(call, stream);
    cuStreamDestroy 4000 cuStreamDestroy_v2(stream: Handle) => contexts::destroy_stream(call, stream);
    cuModuleUnload 2000 cuModuleUnload(module: Handle) => call.then(|process| process.kernels.forget_all());
    cuLibraryUnload 12000 cuLibraryUnload(library: Handle) => call.then(|process| process.kernels.forget_all());

    // Allocation.
    cuMemAlloc 3020 cuMemAlloc_v2(out: *mut Address, bytes: u64) => allocation::plain(call, out, bytes);
    cuMemAllocPitch 3020 cuMemAllocPitch_v2(out: *mut Address, pitch: *mut u64, width: u64, height: u64, item: u32)
        => allocation::pitched(call, (out, pitch), (width, height), item);
    cuMemAllocAsync 11020 cuMemAllocAsync / cuMemAllocAsync_ptsz(out: *mut Address, bytes: u64, stream: Handle)
        => allocation::ordered(call, out, bytes, None, stream);
    cuMemAllocFromPoolAsync 11020 cuMemAllocFromPoolAsync / cuMemAllocFromPoolAsync_ptsz(out: *mut Address, bytes: u64, pool: Handle, stream: Handle)
        => allocation::ordered(call, out, bytes, Some(pool), stream);
    cuMemAllocManaged 6000 cuMemAllocManaged(out: *mut Address, bytes: u64, flags: u32) => allocation::managed(call, out, bytes);
    cuMemFree 3020 cuMemFree_v2(start: Address) => allocation::free(call, start, None);
    cuMemFreeAsync 11020 cuMemFreeAsync / cuMemFreeAsync_ptsz(start: Address, stream: Handle)
        => allocation::free(call, start, Some(stream));
    cuMemPoolCreate 11020 cuMemPoolCreate(out: *mut Handle, properties: *const PoolProperties)
        => call.then(|process| process.pools.plain.extend((*properties).plain_device().map(|device| (*out, device))));
    cuMemPoolDestroy 11020 cuMemPoolDestroy(pool: Handle) => call.then(|process| process.pools.forget(pool));

    // Memory that is not paged, and may hold pointers.
    cuMemAllocHost 3020 cuMemAllocHost_v2(out: *mut Address, bytes: u64) => allocation::holder(call, out, bytes, Holder::Host);
    cuMemHostAlloc 2020 cuMemHostAlloc(out: *mut Address, bytes: u64, flags: u32) => allocation::holder(call, out, bytes, Holder::Host);
    cuMemHostRegister 4000 cuMemHostRegister(start: Address, bytes: u64, flags: u32) => allocation::holder(call, &start, bytes, Holder::Host);
    cuMemHostRegister 6050 cuMemHostRegister_v2(start: Address, bytes: u64, flags: u32) => allocation::holder(call, &start, bytes, Holder::Host);
    cuMemFreeHost 2000 cuMemFreeHost(start: Address) => allocation::end_holder(call, start);
    cuMemHostUnregister 4000 cuMemHostUnregister(start: Address) => allocation::end_holder(call, start);
    cuMemAddressReserve 10020 cuMemAddressReserve(out: *mut Address, bytes: u64, alignment: u64, hint: Address, flags: u64)
        => allocation::holder(call, out, bytes, Holder::Device);
    cuMemAddressFree 10020 cuMemAddressFree(start: Address, bytes: u64) => allocation::end_holder(call, start);
    cuMemMap 10020 cuMemMap(start: Address, bytes: u64, offset: u64, memory: u64, flags: u64)
        => unless_paged(call, start, MAPPED).map(|()| allocation::own_mapping(bytes));

    // Refused for paged memory.
    cuMemUnmap 10020 cuMemUnmap(start: Address, bytes: u64) => unless_paged(call, start, MAPPED);
    cuMemSetAccess 10020 cuMemSetAccess(start: Address, bytes: u64, rights: usize, count: usize) => unless_paged(call, start, MAPPED);
    cuMemRetainAllocationHandle 11000 cuMemRetainAllocationHandle(out: usize, at: Address) => unless_paged(call, at, MAPPED);
    cuMemGetLocationInfo 13040 cuMemGetLocationInfo(start: Address, bytes: u64, summary: u64, sampling: u64, out: usize)
        => unless_paged(call, start, MAPPED);
    cuIpcGetMemHandle 4010 cuIpcGetMemHandle(out: usize, at: Address) => unless_paged(call, at, SHARED);
    cuMemPoolExportPointer 11020 cuMemPoolExportPointer(out: usize, at: Address) => unless_paged(call, at, SHARED);
    cuMemGetHandleForAddressRange 11070 cuMemGetHandleForAddressRange(out: usize, start: Address, bytes: u64, kind: u32, flags: u64)
        => unless_paged(call, start, SHARED);
    cuMulticastBindAddr 12010 cuMulticastBindAddr(group: u64, offset: u64, start: Address, bytes: u64, flags: u64)
        => unless_paged(call, start, SHARED);
    cuMulticastBindAddr 13010 cuMulticastBindAddr_v2(group: u64, device: i32, offset: u64, start: Address, bytes: u64, flags: u64)
        => unless_paged(call, start, SHARED);
    cuLogicalEndpointBindAddr 13030 cuLogicalEndpointBindAddr(id: u64, device: i32, offset: u64, start: Address, bytes: u64, flags: u64)
        => unless_paged(call, start, SHARED);
    cuFabricCpyBatchAsync 13050 cuFabricCpyBatchAsync / cuFabricCpyBatchAsync_ptsz(count: usize, copies: usize, flags: u64, stream: Handle)
        => call.refuse(SHARED);
    cuLaunchCooperativeKernelMultiDevice 9000 cuLaunchCooperativeKernelMultiDevice(launches: usize, count: u32, flags: u32)
        => call.refuse(SHARED);

    // Questions.
    cuMemGetInfo 3020 cuMemGetInfo_v2(free: *mut u64, total: *mut u64) => queries::memory_info(call, free, total);
    cuMemGetAddressRange 3020 cuMemGetAddressRange_v2(start: *mut Address, bytes: *mut u64, at: Address)
        => queries::address_range(call, (start, bytes), at, |at| real(start, bytes, at));
    cuMemGetAccess 10020 cuMemGetAccess(out: usize, location: usize, at: Address)
        => queries::by_proxy(call, at, |at| real(out, location, at));
    cuPointerGetAttribute 4000 cuPointerGetAttribute(out: *mut u64, which: u32, at: Address)
        => queries::attributes(call, (&[which], &[out]), at, |at| real(out, which, at));
    cuPointerGetAttributes 7000 cuPointerGetAttributes(count: u32, which: *const u32, out: *const *mut u64, at: Address)
        => queries::attributes(call, (items(which, count as usize), items(out, count as usize)), at, |at| real(count, which, out, at));
    cuPointerSetAttribute 6000 cuPointerSetAttribute(value: usize, which: u32, at: Address)
        => queries::by_proxy(call, at, |at| real(value, which, at));
    cuMemPoolGetAttribute 11020 cuMemPoolGetAttribute(pool: Handle, which: u32, out: *mut u64)
        => queries::pool_attribute(call, pool, which, out);
    cuMemPoolSetAttribute 11020 cuMemPoolSetAttribute(pool: Handle, which: u32, value: usize)
        => queries::set_pool_attribute(call, pool, which);

    // Linear copies.
    cuMemcpy 4000 cuMemcpy / cuMemcpy_ptds(to: Address, from: Address, bytes: u64)
        => copies::linear(call, (to, from, bytes), None, |to, from, bytes| real(to, from, bytes));
    cuMemcpyHtoD 3020 cuMemcpyHtoD_v2 / cuMemcpyHtoD_v2_ptds(to: Address, from: Address, bytes: u64)
        => copies::linear(call, (to, from, bytes), None, |to, from, bytes| real(to, from, bytes));
    cuMemcpyDtoH 3020 cuMemcpyDtoH_v2 / cuMemcpyDtoH_v2_ptds(to: Address, from: Address, bytes: u64)
        => copies::linear(call, (to, from, bytes), None, |to, from, bytes| real(to, from, bytes));
    cuMemcpyDtoD 3020 cuMemcpyDtoD_v2 / cuMemcpyDtoD_v2_ptds(to: Address, from: Address, bytes: u64)
        => copies::linear(call, (to, from, bytes), None, |to, from, bytes| real(to, from, bytes));
    cuMemcpyPeer 4000 cuMemcpyPeer / cuMemcpyPeer_ptds(to: Address, target: Handle, from: Address, source: Handle, bytes: u64)
        => copies::linear(call, (to, from, bytes), None, |to, from, bytes| real(to, target, from, source, bytes));
    cuMemcpyAsync 4000 cuMemcpyAsync / cuMemcpyAsync_ptsz(to: Address, from: Address, bytes: u64, stream: Handle)
        => copies::linear(call, (to, from, bytes), Some(stream), |to, from, bytes| real(to, from, bytes, stream));
    cuMemcpyHtoDAsync 3020 cuMemcpyHtoDAsync_v2 / cuMemcpyHtoDAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle)
        => copies::linear(call, (to, from, bytes), Some(stream), |to, from, bytes| real(to, from, bytes, stream));
    cuMemcpyDtoHAsync 3020 cuMemcpyDtoHAsync_v2 / cuMemcpyDtoHAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle)
        => copies::linear(call, (to, from, bytes), Some(stream), |to, from, bytes| real(to, from, bytes, stream));
    cuMemcpyDtoDAsync 3020 cuMemcpyDtoDAsync_v2 / cuMemcpyDtoDAsync_v2_ptsz(to: Address, from: Address, bytes: u64, stream: Handle)
        => copies::linear(call, (to, from, bytes), Some(stream), |to, from, bytes| real(to, from, bytes, stream));
    cuMemcpyPeerAsync 4000 cuMemcpyPeerAsync / cuMemcpyPeerAsync_ptsz(to: Address, target: Handle, from: Address, source: Handle, bytes: u64, stream: Handle)
        => copies::linear(call, (to, from, bytes), Some(stream), |to, from, bytes| real(to, target, from, source, bytes, stream));
    cuMemcpyWithAttributesAsync 13020 cuMemcpyWithAttributesAsync / cuMemcpyWithAttributesAsync_ptsz(to: Address, from: Address, bytes: u64, how: usize, stream: Handle)
        => copies::linear(call, (to, from, bytes), Some(stream), |to, from, bytes| real(to, from, bytes, how, stream));
    cuMemcpyDtoA 3020 cuMemcpyDtoA_v2 / cuMemcpyDtoA_v2_ptds(array: Handle, offset: u64, from: Address, bytes: u64)
        => copies::bytes(call, from, bytes, Read, None);
    cuMemcpyAtoD 3020 cuMemcpyAtoD_v2 / cuMemcpyAtoD_v2_ptds(to: Address, array: Handle, offset: u64, bytes: u64)
        => copies::bytes(call, to, bytes, Write, None);

    // Copies with rows, and batches.
    cuMemcpy2D 3020 cuMemcpy2D_v2 / cuMemcpy2D_v2_ptds(copy: Option<&Copy2d>) => copies::pitched(call, copy, None);
    cuMemcpy2DUnaligned 3020 cuMemcpy2DUnaligned_v2 / cuMemcpy2DUnaligned_v2_ptds(copy: Option<&Copy2d>) => copies::pitched(call, copy, None);
    cuMemcpy3D 3020 cuMemcpy3D_v2 / cuMemcpy3D_v2_ptds(copy: Option<&Copy3d>) => copies::pitched(call, copy, None);
    cuMemcpy3DPeer 4000 cuMemcpy3DPeer / cuMemcpy3DPeer_ptds(copy: Option<&Copy3d>) => copies::pitched(call, copy, None);
    cuMemcpy2DAsync 3020 cuMemcpy2DAsync_v2 / cuMemcpy2DAsync_v2_ptsz(copy: Option<&Copy2d>, stream: Handle) => copies::pitched(call, copy, Some(stream));
    cuMemcpy3DAsync 3020 cuMemcpy3DAsync_v2 / cuMemcpy3DAsync_v2_ptsz(copy: Option<&Copy3d>, stream: Handle) => copies::pitched(call, copy, Some(stream));
    cuMemcpy3DPeerAsync 4000 cuMemcpy3DPeerAsync / cuMemcpy3DPeerAsync_ptsz(copy: Option<&Copy3d>, stream: Handle) => copies::pitched(call, copy, Some(stream));
    cuMemcpyBatchAsync 12080 cuMemcpyBatchAsync / cuMemcpyBatchAsync_ptsz(to: *const u64, from: *const u64, bytes: *const u64, count: usize, how: usize, which: usize, hows: usize, failed: usize, stream: Handle)
        => copies::batch(call, [to, from, bytes].map(|list| items(list, count)), stream);
    cuMemcpyBatchAsync 13000 cuMemcpyBatchAsync_v2 / cuMemcpyBatchAsync_v2_ptsz(to: *const u64, from: *const u64, bytes: *const u64, count: usize, how: usize, which: usize, hows: usize, stream: Handle)
        => copies::batch(call, [to, from, bytes].map(|list| items(list, count)), stream);
    cuMemcpy3DBatchAsync 12080 cuMemcpy3DBatchAsync / cuMemcpy3DBatchAsync_ptsz(count: usize, list: *const BatchCopy3d, failed: usize, flags: u64, stream: Handle)
        => copies::batch_3d(call, items(list, count), stream);
    cuMemcpy3DBatchAsync 13000 cuMemcpy3DBatchAsync_v2 / cuMemcpy3DBatchAsync_v2_ptsz(count: usize, list: *const BatchCopy3d, flags: u64, stream: Handle)
        => copies::batch_3d(call, items(list, count), stream);
    cuMemcpy3DWithAttributesAsync 13020 cuMemcpy3DWithAttributesAsync / cuMemcpy3DWithAttributesAsync_ptsz(copy: *const BatchCopy3d, flags: u64, stream: Handle)
        => copies::batch_3d(call, items(copy, 1), stream);
    cuMemBatchDecompressAsync 12060 cuMemBatchDecompressAsync / cuMemBatchDecompressAsync_ptsz(list: *const Decompression, count: usize, flags: u32, failed: usize, stream: Handle)
        => copies::onwards(call, items(list, count).iter().flat_map(|one| one.addresses), stream);

    // Memsets.
    cuMemsetD8 3020 cuMemsetD8_v2 / cuMemsetD8_v2_ptds(to: Address, value: u8, count: u64)
        => copies::fill::<u8>(call, (to, count), None, |to, count| real(to, value, count));
    cuMemsetD16 3020 cuMemsetD16_v2 / cuMemsetD16_v2_ptds(to: Address, value: u16, count: u64)
        => copies::fill::<u16>(call, (to, count), None, |to, count| real(to, value, count));
    cuMemsetD32 3020 cuMemsetD32_v2 / cuMemsetD32_v2_ptds(to: Address, value: u32, count: u64)
        => copies::fill::<u32>(call, (to, count), None, |to, count| real(to, value, count));
    cuMemsetD8Async 3020 cuMemsetD8Async / cuMemsetD8Async_ptsz(to: Address, value: u8, count: u64, stream: Handle)
        => copies::fill::<u8>(call, (to, count), Some(stream), |to, count| real(to, value, count, stream));
    cuMemsetD16Async 3020 cuMemsetD16Async / cuMemsetD16Async_ptsz(to: Address, value: u16, count: u64, stream: Handle)
        => copies::fill::<u16>(call, (to, count), Some(stream), |to, count| real(to, value, count, stream));
    cuMemsetD32Async 3020 cuMemsetD32Async / cuMemsetD32Async_ptsz(to: Address, value: u32, count: u64, stream: Handle)
        => copies::fill::<u32>(call, (to, count), Some(stream), |to, count| real(to, value, count, stream));
    cuMemsetD2D8 3020 cuMemsetD2D8_v2 / cuMemsetD2D8_v2_ptds(to: Address, pitch: u64, value: u8, width: u64, rows: u64)
        => copies::fill_rows::<u8>(call, (to, pitch), [width, rows], None);
    cuMemsetD2D16 3020 cuMemsetD2D16_v2 / cuMemsetD2D16_v2_ptds(to: Address, pitch: u64, value: u16, width: u64, rows: u64)
        => copies::fill_rows::<u16>(call, (to, pitch), [width, rows], None);
    cuMemsetD2D32 3020 cuMemsetD2D32_v2 / cuMemsetD2D32_v2_ptds(to: Address, pitch: u64, value: u32, width: u64, rows: u64)
        => copies::fill_rows::<u32>(call, (to, pitch), [width, rows], None);
    cuMemsetD2D8Async 3020 cuMemsetD2D8Async / cuMemsetD2D8Async_ptsz(to: Address, pitch: u64, value: u8, width: u64, rows: u64, stream: Handle)
        => copies::fill_rows::<u8>(call, (to, pitch), [width, rows], Some(stream));
    cuMemsetD2D16Async 3020 cuMemsetD2D16Async / cuMemsetD2D16Async_ptsz(to: Address, pitch: u64, value: u16, width: u64, rows: u64, stream: Handle)
        => copies::fill_rows::<u16>(call, (to, pitch), [width, rows], Some(stream));
    cuMemsetD2D32Async 3020 cuMemsetD2D32Async / cuMemsetD2D32Async_ptsz(to: Address, pitch: u64, value: u32, width: u64, rows: u64, stream: Handle)
        => copies::fill_rows::<u32>(call, (to, pitch), [width, rows], Some(stream));

    // Streams that wait for values, and write them.
    cuStreamWaitValue32 8000 cuStreamWaitValue32 / cuStreamWaitValue32_ptsz(stream: Handle, at: Address, value: u32, flags: u32) => copies::signal(call, [at], stream);
    cuStreamWaitValue32 11070 cuStreamWaitValue32_v2 / cuStreamWaitValue32_v2_ptsz(stream: Handle, at: Address, value: u32, flags: u32) => copies::signal(call, [at], stream);
    cuStreamWaitValue64 9000 cuStreamWaitValue64 / cuStreamWaitValue64_ptsz(stream: Handle, at: Address, value: u64, flags: u32) => copies::signal(call, [at], stream);
    cuStreamWaitValue64 11070 cuStreamWaitValue64_v2 / cuStreamWaitValue64_v2_ptsz(stream: Handle, at: Address, value: u64, flags: u32) => copies::signal(call, [at], stream);
    cuStreamWriteValue32 8000 cuStreamWriteValue32 / cuStreamWriteValue32_ptsz(stream: Handle, at: Address, value: u32, flags: u32) => copies::signal(call, [at], stream);
    cuStreamWriteValue32 11070 cuStreamWriteValue32_v2 / cuStreamWriteValue32_v2_ptsz(stream: Handle, at: Address, value: u32, flags: u32) => copies::signal(call, [at], stream);
    cuStreamWriteValue64 9000 cuStreamWriteValue64 / cuStreamWriteValue64_ptsz(stream: Handle, at: Address, value: u64, flags: u32) => copies::signal(call, [at], stream);
    cuStreamWriteValue64 11070 cuStreamWriteValue64_v2 / cuStreamWriteValue64_v2_ptsz(stream: Handle, at: Address, value: u64, flags: u32) => copies::signal(call, [at], stream);
    cuStreamBatchMemOp 8000 cuStreamBatchMemOp / cuStreamBatchMemOp_ptsz(stream: Handle, count: u32, list: *const MemoryOperation, flags: u32)
        => copies::signal(call, items(list, count as usize).iter().filter_map(MemoryOperation::address), stream);
    cuStreamBatchMemOp 11070 cuStreamBatchMemOp_v2 / cuStreamBatchMemOp_v2_ptsz(stream: Handle, count: u32, list: *const MemoryOperation, flags: u32)
        => copies::signal(call, items(list, count as usize).iter().filter_map(MemoryOperation::address), stream);

    // Kernels.
    cuLaunchKernel 4000 cuLaunchKernel / cuLaunchKernel_ptsz(kernel: Handle, a: u32, b: u32, c: u32, x: u32, y: u32, z: u32, shared: u32, stream: Handle, each: *const *const u8, extra: *const usize)
        => launches::kernel(call, kernel, Arguments { each, extra }, stream);
    cuLaunchCooperativeKernel 9000 cuLaunchCooperativeKernel / cuLaunchCooperativeKernel_ptsz(kernel: Handle, a: u32, b: u32, c: u32, x: u32, y: u32, z: u32, shared: u32, stream: Handle, each: *const *const u8)
        => launches::kernel(call, kernel, Arguments { each, extra: std::ptr::null() }, stream);
    cuLaunchKernelEx 11060 cuLaunchKernelEx / cuLaunchKernelEx_ptsz(config: Option<&LaunchConfig>, kernel: Handle, each: *const *const u8, extra: *const usize)
        => config.map_or_else(|| call.pass(), |config| launches::kernel(call, kernel, Arguments { each, extra }, config.stream));
    cuLaunch 2000 cuLaunch(kernel: Handle) => launches::with_hidden_arguments(call, kernel, 0);
    cuLaunchGrid 2000 cuLaunchGrid(kernel: Handle, width: i32, height: i32) => launches::with_hidden_arguments(call, kernel, 0);
    cuLaunchGridAsync 2000 cuLaunchGridAsync(kernel: Handle, width: i32, height: i32, stream: Handle)
        => launches::with_hidden_arguments(call, kernel, stream);

    // Textures.
    cuTexObjectCreate 5000 cuTexObjectCreate(out: *mut u64, resource: Option<&Resource>, texture: usize, view: usize)
        => launches::texture(call, out, resource);
    cuTexObjectDestroy 5000 cuTexObjectDestroy(texture: u64) => call.then(|process| _ = process.holders.textures.remove(&texture));
    cuTexRefSetAddress 3020 cuTexRefSetAddress_v2(offset: usize, reference: Handle, at: Address, bytes: u64)
        => launches::bind_texture(call, reference, at);
    cuTexRefSetAddress2D 3020 cuTexRefSetAddress2D_v2(reference: Handle, shape: usize, at: Address, pitch: u64)
        => launches::bind_texture(call, reference, at);
    cuTexRefSetAddress2D 4010 cuTexRefSetAddress2D_v3(reference: Handle, shape: usize, at: Address, pitch: u64)
        => launches::bind_texture(call, reference, at);

    // Captures.
    cuStreamBeginCapture 10000 cuStreamBeginCapture / cuStreamBeginCapture_ptsz(stream: Handle)
        => change_capture(call, stream, || contexts::begin_relaxed(call.stream(stream)));
    cuStreamBeginCapture 10010 cuStreamBeginCapture_v2 / cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32)
        => change_capture(call, stream, || real(stream, relaxed(mode)).result());
    cuStreamBeginCaptureToGraph 12030 cuStreamBeginCaptureToGraph / cuStreamBeginCaptureToGraph_ptsz(stream: Handle, graph: Handle, after: usize, edges: usize, count: usize, mode: u32)
        => change_capture(call, stream, || real(stream, graph, after, edges, count, relaxed(mode)).result());
    cuStreamBeginRecaptureToGraph 13030 cuStreamBeginRecaptureToGraph / cuStreamBeginRecaptureToGraph_ptsz(stream: Handle, mode: u32, graph: Handle, callback: usize, data: usize)
        => change_capture(call, stream, || real(stream, relaxed(mode), graph, callback, data).result());
    cuStreamBeginCaptureToCig 13010 cuStreamBeginCaptureToCig / cuStreamBeginCaptureToCig_ptsz(stream: Handle, target: usize)
        => call.refuse("work that a graphics API submits cannot be paged");
    cuStreamEndCapture 10000 cuStreamEndCapture / cuStreamEndCapture_ptsz(stream: Handle, out: usize)
        => change_capture(call, stream, || call.pass());

    // Graphs.
    cuGraphLaunch 10000 cuGraphLaunch / cuGraphLaunch_ptsz(graph: Handle, stream: Handle) => launches::graph(call, graph, stream);
    cuGraphInstantiate 10000 cuGraphInstantiate(out: *mut Handle, source: Handle, node: usize, log: usize, room: usize)
        => launches::instantiate(call, out, source, true);
    cuGraphInstantiate 11000 cuGraphInstantiate_v2(out: *mut Handle, source: Handle, node: usize, log: usize, room: usize)
        => launches::instantiate(call, out, source, true);
    cuGraphInstantiateWithFlags 11040 cuGraphInstantiateWithFlags(out: *mut Handle, source: Handle, flags: u64)
        => launches::instantiate(call, out, source, true);
    cuGraphInstantiateWithParams 12000 cuGraphInstantiateWithParams / cuGraphInstantiateWithParams_ptsz(out: *mut Handle, source: Handle, how: usize)
        => launches::instantiate(call, out, source, true);
    cuGraphExecUpdate 10020 cuGraphExecUpdate(graph: Handle, source: Handle, node: usize, result: usize)
        => launches::instantiate(call, &graph, source, false);
    cuGraphExecUpdate 12000 cuGraphExecUpdate_v2(graph: Handle, source: Handle, result: usize)
        => launches::instantiate(call, &graph, source, false);
    cuGraphExecDestroy 10000 cuGraphExecDestroy(graph: Handle) => call.then(|process| process.graphs.remove(graph));

    cuGraphAddMemcpyNode 10000 cuGraphAddMemcpyNode(out: usize, graph: Handle, after: usize, count: usize, new: Option<&Copy3d>, context: Handle)
        => launches::node(call, new.map(Node::Copy), None);
    cuGraphAddMemsetNode 10000 cuGraphAddMemsetNode(out: usize, graph: Handle, after: usize, count: usize, new: Option<&MemsetNode>, context: Handle)
        => launches::node(call, new.map(Node::Memset), None);
    cuGraphAddBatchMemOpNode 11070 cuGraphAddBatchMemOpNode(out: usize, graph: Handle, after: usize, count: usize, new: Option<&MemoryOperationsNode>)
        => launches::node(call, new.map(Node::MemoryOperations), None);
    cuGraphAddChildGraphNode 10000 cuGraphAddChildGraphNode(out: usize, graph: Handle, after: usize, count: usize, child: Handle)
        => launches::node(call, Some(Node::Child(child)), None);
    cuGraphAddNode 12020 cuGraphAddNode(out: usize, graph: Handle, after: usize, count: usize, new: *const AnyNode)
        => launches::node(call, new.as_ref().map(Node::any), None);
    cuGraphAddNode 12030 cuGraphAddNode_v2(out: usize, graph: Handle, after: usize, edges: usize, count: usize, new: *const AnyNode)
        => launches::node(call, new.as_ref().map(Node::any), None);
    cuGraphAddNode 13040 cuGraphAddNode_v3(out: usize, graph: Handle, after: usize, edges: usize, count: usize, new: *const AnyNode)
        => launches::node(call, new.as_ref().map(Node::any), None);
    cuGraphMemcpyNodeSetParams 10000 cuGraphMemcpyNodeSetParams(node: Handle, new: Option<&Copy3d>) => launches::node(call, new.map(Node::Copy), None);
    cuGraphMemsetNodeSetParams 10000 cuGraphMemsetNodeSetParams(node: Handle, new: Option<&MemsetNode>) => launches::node(call, new.map(Node::Memset), None);
    cuGraphBatchMemOpNodeSetParams 11070 cuGraphBatchMemOpNodeSetParams(node: Handle, new: Option<&MemoryOperationsNode>)
        => launches::node(call, new.map(Node::MemoryOperations), None);
    cuGraphNodeSetParams 12020 cuGraphNodeSetParams(node: Handle, new: *const AnyNode) => launches::node(call, new.as_ref().map(Node::any), None);
    cuGraphNodeSetParams 13040 cuGraphNodeSetParams_v2(node: Handle, new: *const AnyNode) => launches::node(call, new.as_ref().map(Node::any), None);

    cuGraphExecKernelNodeSetParams 10010 cuGraphExecKernelNodeSetParams(graph: Handle, node: Handle, new: Option<&KernelNodeV1>)
        => launches::node(call, new.map(|new| Node::Kernel(new, 0)), Some((graph, node)));
    cuGraphExecKernelNodeSetParams 12000 cuGraphExecKernelNodeSetParams_v2(graph: Handle, node: Handle, new: Option<&KernelNode>)
        => launches::node(call, new.map(Node::kernel), Some((graph, node)));
    cuGraphExecMemcpyNodeSetParams 10020 cuGraphExecMemcpyNodeSetParams(graph: Handle, node: Handle, new: Option<&Copy3d>, context: Handle)
        => launches::node(call, new.map(Node::Copy), Some((graph, node)));
    cuGraphExecMemsetNodeSetParams 10020 cuGraphExecMemsetNodeSetParams(graph: Handle, node: Handle, new: Option<&MemsetNode>, context: Handle)
        => launches::node(call, new.map(Node::Memset), Some((graph, node)));
    cuGraphExecBatchMemOpNodeSetParams 11070 cuGraphExecBatchMemOpNodeSetParams(graph: Handle, node: Handle, new: Option<&MemoryOperationsNode>)
        => launches::node(call, new.map(Node::MemoryOperations), Some((graph, node)));
    cuGraphExecChildGraphNodeSetParams 11010 cuGraphExecChildGraphNodeSetParams(graph: Handle, node: Handle, child: Handle)
        => launches::node(call, Some(Node::Child(child)), Some((graph, node)));
    cuGraphExecNodeSetParams 12020 cuGraphExecNodeSetParams(graph: Handle, node: Handle, new: *const AnyNode)
        => launches::node(call, new.as_ref().map(Node::any), Some((graph, node)));
}
