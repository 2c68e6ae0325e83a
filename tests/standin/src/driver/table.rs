//! Every exported function: its handler, what it needs, and the driver version that introduced it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::abi::{Handler, In, Out};
use super::copy::Side::{Any, Device, Host};
use super::{Driver, Outcome, context, copy, device, kernel, managed, memory, stream, vmm};

/// What must hold before a function can be called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    /// Nothing; and the call is neither logged nor failed on request.
    Unlogged,
    Nothing,
    Init,
    /// A current context that is not lost.
    Context,
}

type Run = dyn Fn(&mut Driver, &[u64]) -> Outcome + Send + Sync;

pub(crate) struct Function {
    pub name: &'static str,
    /// For each parameter, the bits of its word that count.
    pub widths: Vec<u64>,
    pub since: u32,
    pub needs: Needs,
    pub run: Box<Run>,
}

pub(crate) static FUNCTIONS: LazyLock<BTreeMap<&'static str, Function>> = LazyLock::new(|| {
    let mut table = Table { functions: BTreeMap::new(), needs: Needs::Unlogged };
    without_context(&mut table);
    table.needs = Needs::Context;
    ordering(&mut table);
    allocation(&mut table);
    transfers(&mut table);
    table.functions
});

/// A name without its `_v2` or the like.
pub(crate) fn unversioned(name: &str) -> &str {
    name.rsplit_once("_v").map_or(name, |(stem, _)| stem)
}

/// The unversioned name of a function that exists.
pub(crate) fn family(name: &str) -> Option<&'static str> {
    FUNCTIONS.keys().map(|known| unversioned(known)).find(|known| *known == unversioned(name))
}

struct Table {
    functions: BTreeMap<&'static str, Function>,
    needs: Needs,
}

impl Table {
    fn add<P, H: Handler<P>>(&mut self, name: &'static str, handler: H) -> &mut Function {
        let run = Box::new(move |d: &mut Driver, words: &[u64]| handler.run(d, words));
        let function = Function { name, widths: H::masks(), since: 0, needs: self.needs, run };
        self.functions.entry(name).or_insert(function)
    }
}

fn without_context(t: &mut Table) {
    t.add("um_standin_set", super::set);
    t.add("um_standin_problems", super::problems);
    t.add("um_standin_device_memory", super::device_memory);
    t.add("um_standin_count", super::count);
    t.add("um_standin_lose_contexts", super::lose_contexts);
    t.add("cuGetErrorName", device::error_name);
    t.add("cuGetErrorString", device::error_name);

    t.needs = Needs::Nothing;
    t.add("cuInit", device::init);
    t.add("cuDriverGetVersion", device::version);

    t.needs = Needs::Init;
    t.add("cuDeviceGetCount", device::count);
    t.add("cuDeviceGet", device::get);
    t.add("cuDeviceGetName", device::name);
    t.add("cuDeviceGetPCIBusId", device::pci_id);
    t.add("cuDeviceGetUuid", device::uuid);
    t.add("cuDeviceGetUuid_v2", device::uuid).since = 11040;
    t.add("cuDeviceTotalMem_v2", device::total_memory);
    t.add("cuDeviceGetAttribute", device::attribute);
    t.add("cuDeviceCanAccessPeer", device::can_access_peer);
    t.add("cuDevicePrimaryCtxRetain", context::retain_primary);
    t.add("cuDevicePrimaryCtxRelease_v2", context::release_primary).since = 11000;
    t.add("cuDevicePrimaryCtxGetState", context::primary_state);
    t.add("cuCtxCreate_v2", context::create);
    t.add("cuCtxCreate_v3", |d: &mut Driver, out, _: u64, _: i32, flags, device| {
        context::create(d, out, flags, device)
    })
    .since = 11040;
    t.add("cuCtxCreate_v4", |d: &mut Driver, out, _: u64, flags, device| {
        context::create(d, out, flags, device)
    })
    .since = 12050;
    t.add("cuCtxDestroy_v2", context::destroy);
    t.add("cuCtxPushCurrent_v2", context::push);
    t.add("cuCtxPopCurrent_v2", context::pop);
    t.add("cuCtxSetCurrent", context::set_current);
    t.add("cuCtxGetCurrent", context::get_current);
    t.add("cuCtxGetDevice", context::get_device);
    t.add("cuMemGetAllocationGranularity", vmm::granularity).since = 10020;
    t.add("cuPointerGetAttribute", memory::attribute);
}

fn ordering(t: &mut Table) {
    t.add("cuCtxSynchronize", context::synchronize);
    t.add("cuCtxSetFlags", |_: &mut Driver, _: u32| Ok(())).since = 12010;
    t.add("cuCtxGetStreamPriorityRange", |_: &mut Driver, least: Out<i32>, most: Out<i32>| {
        least.put(0).and(most.put(-5))
    });
    t.add("cuCtxEnablePeerAccess", context::enable_peer);
    t.add("cuCtxDisablePeerAccess", context::disable_peer);

    t.add("cuStreamCreate", stream::create);
    t.add("cuStreamCreateWithPriority", |d: &mut Driver, out, flags, _: i32| {
        stream::create(d, out, flags)
    });
    t.add("cuStreamDestroy_v2", stream::destroy);
    t.add("cuStreamGetId", stream::id).since = 12000;
    t.add("cuStreamGetCtx", stream::get_context);
    t.add("cuStreamGetFlags", stream::flags);
    t.add("cuStreamIsCapturing", |d: &mut Driver, stream, out: Out<u32>| {
        d.stream(stream).and(out.put(0))
    });
    t.add("cuStreamQuery", stream::query);
    t.add("cuStreamSynchronize", stream::synchronize);
    t.add("cuStreamWaitEvent", stream::wait_event);
    t.add("cuLaunchHostFunc", stream::host_function);

    t.add("cuEventCreate", stream::create_event);
    t.add("cuEventDestroy_v2", stream::destroy_event);
    t.add("cuEventRecord", stream::record);
    t.add("cuEventQuery", stream::query_event);
    t.add("cuEventSynchronize", stream::synchronize_event);
    t.add("cuEventElapsedTime", stream::elapsed);
    t.add("cuEventElapsedTime_v2", stream::elapsed).since = 12080;

    t.add("cuModuleLoadData", kernel::load);
    t.add("cuModuleLoadDataEx", |d: &mut Driver, out, image, _: u32, _: u64, _: u64| {
        kernel::load(d, out, image)
    });
    t.add("cuModuleUnload", kernel::unload);
    t.add("cuModuleGetFunction", kernel::function);
    t.add("cuFuncSetAttribute", |_: &mut Driver, _: u64, _: u32, _: i32| Ok(()));
    t.add("cuLaunchKernel", kernel::launch);
}

fn allocation(t: &mut Table) {
    t.add("cuMemGetInfo_v2", memory::info);
    t.add("cuMemAlloc_v2", memory::alloc);
    t.add("cuMemFree_v2", memory::free);
    t.add("cuMemAllocAsync", memory::alloc_async).since = 11020;
    t.add("cuMemFreeAsync", memory::free_async).since = 11020;
    t.add("cuMemGetAddressRange_v2", memory::address_range);
    t.add("cuMemHostAlloc", memory::host_alloc);
    t.add("cuMemAllocHost_v2", |d: &mut Driver, out, bytes| memory::host_alloc(d, out, bytes, 0));
    t.add("cuMemFreeHost", memory::free_host);
    t.add("cuMemHostRegister_v2", memory::register);
    t.add("cuMemHostUnregister", memory::unregister);
    t.add("cuMemHostGetDevicePointer_v2", memory::device_pointer);

    t.add("cuMemAddressReserve", vmm::reserve).since = 10020;
    t.add("cuMemAddressFree", vmm::free_addresses).since = 10020;
    t.add("cuMemCreate", vmm::create).since = 10020;
    t.add("cuMemRelease", vmm::release).since = 10020;
    t.add("cuMemMap", vmm::map).since = 10020;
    t.add("cuMemUnmap", vmm::unmap).since = 10020;
    t.add("cuMemSetAccess", vmm::set_access).since = 10020;

    t.add("cuMemAllocManaged", managed::alloc);
    t.add("cuMemPrefetchAsync", |d: &mut Driver, address, bytes, device, stream| {
        managed::prefetch(d, address, bytes, managed::ordinal(device), 0, stream)
    });
    t.add("cuMemPrefetchAsync_v2", managed::prefetch).since = 12020;
    t.add("cuMemAdvise", |d: &mut Driver, address, bytes, advice, device| {
        managed::advise(d, address, bytes, advice, managed::ordinal(device))
    });
    t.add("cuMemAdvise_v2", managed::advise).since = 12020;
    t.add("cuMemRangeGetAttribute", managed::attribute);
    t.add("cuStreamAttachMemAsync", managed::attach);
    t.add("cuMemPrefetchBatchAsync", managed::prefetch_batch).since = 13000;
    t.add("cuMemDiscardBatchAsync", managed::discard_batch).since = 13000;
}

fn transfers(t: &mut Table) {
    for (now, queued, to, from) in [
        ("cuMemcpy", "cuMemcpyAsync", Any, Any),
        ("cuMemcpyHtoD_v2", "cuMemcpyHtoDAsync_v2", Device, Host),
        ("cuMemcpyDtoH_v2", "cuMemcpyDtoHAsync_v2", Host, Device),
        ("cuMemcpyDtoD_v2", "cuMemcpyDtoDAsync_v2", Device, Device),
    ] {
        t.add(now, copy::now(to, from));
        t.add(queued, copy::queued(to, from));
    }
    t.add("cuMemcpyPeer", |d: &mut Driver, to, to_context, from, from_context, bytes| {
        copy::peer(d, to, to_context, from, from_context, bytes, stream::LEGACY)
    });
    t.add("cuMemcpyPeerAsync", copy::peer);
    for name in ["cuMemcpy2D_v2", "cuMemcpy2DUnaligned_v2"] {
        t.add(name, |d: &mut Driver, what: In<_>| copy::rectangle(d, what, None));
    }
    t.add("cuMemcpy2DAsync_v2", |d: &mut Driver, what: In<_>, on| {
        copy::rectangle(d, what, Some(on))
    });

    for (now, queued, size) in [
        ("cuMemsetD8_v2", "cuMemsetD8Async", 1),
        ("cuMemsetD16_v2", "cuMemsetD16Async", 2),
        ("cuMemsetD32_v2", "cuMemsetD32Async", 4),
    ] {
        t.add(now, move |d: &mut Driver, address, value: u32, count| {
            copy::set(d, address, &value.to_le_bytes()[..size], count, None)
        });
        t.add(queued, move |d: &mut Driver, address, value: u32, count, on| {
            copy::set(d, address, &value.to_le_bytes()[..size], count, Some(on))
        });
    }
}
