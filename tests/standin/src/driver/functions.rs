//! Every exported function: its handler, what it needs, and the driver version that introduced it.

use super::abi::{In, Out, Param};
use super::copy::Side::{Any, Device, Host};
use super::copy::{Fill, Volume};
use super::kernel::Request;
use super::module::Form::{Anywhere, InContext};
use super::queue::HostCall;
use super::table::{self, Needs, Table};
use super::{
    Driver, capture, context, copy, device, graph, kernel, managed, memory, module, pointer, pool,
    stream, texture, vmm,
};

pub(super) fn list(t: &mut Table) {
    without_context(t);
    t.needs = Needs::Context;
    ordering(t);
    programs(t);
    graphs(t);
    allocation(t);
    transfers(t);
}

fn without_context(t: &mut Table) {
    t.add("um_standin_set", super::set);
    t.add("um_standin_problems", super::problems);
    t.add("um_standin_device_memory", super::device_memory);
    t.add("um_standin_count", super::count);
    t.add("um_standin_lose_contexts", super::lose_contexts);
    t.add("um_standin_waits", super::waits);
    t.add("um_standin_add", |d: &mut Driver, symbols| d.add_symbols(symbols));
    t.add("cuGetProcAddress", table::address_or_error).since = 11030;
    t.add("cuGetProcAddress_v2", table::address).since = 12000;
    t.add("cuThreadExchangeStreamCaptureMode", capture::exchange_mode);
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
    t.add("cuDevicePrimaryCtxReset_v2", context::reset_primary).since = 11000;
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
    t.add("cuCtxGetDevice", |d: &mut Driver, out| context::get_device(d, out, 0));
    t.add("cuCtxGetDevice_v2", context::get_device).since = 13000;
    t.add("cuMemGetAllocationGranularity", vmm::granularity).since = 10020;
    t.add("cuPointerGetAttribute", pointer::attribute);
    t.add("cuPointerGetAttributes", pointer::attributes);
    t.add("cuDeviceGetDefaultMemPool", pool::default).since = 11020;
    t.add("cuDeviceGetMemPool", pool::default).since = 11020;
}

fn ordering(t: &mut Table) {
    t.add("cuCtxSynchronize", |d: &mut Driver| context::synchronize(d, 0));
    t.add("cuCtxSynchronize_v2", context::synchronize).since = 13000;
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
    t.add("cuStreamGetCtx_v2", |d: &mut Driver, stream, out, green: Out<u64>| {
        // It may be null.
        let _ = green.put(0);
        stream::get_context(d, stream, out)
    })
    .since = 12050;
    t.add("cuStreamGetDevice", stream::get_device).since = 12080;
    t.add("cuStreamQuery", stream::query);
    t.add("cuStreamSynchronize", stream::synchronize);
    t.add("cuStreamWaitEvent", stream::wait_event);
    t.add("cuStreamWaitValue32_v2", stream::wait_value).since = 11070;
    t.add("cuLaunchHostFunc", stream::host_function);

    t.add("cuEventCreate", stream::create_event);
    t.add("cuEventDestroy_v2", stream::destroy_event);
    t.add("cuEventRecord", stream::record);
    t.add("cuEventRecordWithFlags", |d: &mut Driver, event, stream, flags: u32| {
        super::supported(flags == 0).and_then(|()| stream::record(d, event, stream))
    });
    t.add("cuEventQuery", stream::query_event);
    t.add("cuEventSynchronize", stream::synchronize_event);
    t.add("cuEventElapsedTime", stream::elapsed);
    t.add("cuEventElapsedTime_v2", stream::elapsed).since = 12080;
}

fn programs(t: &mut Table) {
    t.add("cuModuleLoadData", |d: &mut Driver, out, image| module::load(d, InContext, out, image));
    t.add("cuModuleLoadDataEx", |d: &mut Driver, out, image, _: u32, _: u64, _: u64| {
        module::load(d, InContext, out, image)
    });
    t.add("cuModuleUnload", module::unload);
    t.add("cuModuleGetFunction", module::function(InContext));
    t.add("cuModuleGetGlobal_v2", module::variable(InContext));
    t.add("cuFuncSetAttribute", |_: &mut Driver, _: u64, _: u32, _: i32| Ok(()));
    t.add("cuFuncGetModule", module::module_of).since = 11000;
    t.add("cuFuncGetName", module::name(InContext)).since = 12030;
    t.add("cuFuncGetParamInfo", module::parameter(InContext)).since = 12040;

    t.add(
        "cuLibraryLoadData",
        |d: &mut Driver, out, image, _: u64, _: u64, _: u32, _: u64, _: u64, _: u32| {
            module::load(d, Anywhere, out, image)
        },
    )
    .since = 12000;
    t.add("cuLibraryUnload", module::unload).since = 12000;
    t.add("cuLibraryGetKernel", module::function(Anywhere)).since = 12000;
    t.add("cuLibraryGetGlobal", module::variable(Anywhere)).since = 12000;
    t.add("cuKernelGetFunction", module::kernel_function).since = 12000;
    t.add("cuKernelGetName", module::name(Anywhere)).since = 12030;
    t.add("cuKernelGetParamInfo", module::parameter(Anywhere)).since = 12040;
    t.add("cuKernelGetLibrary", module::module_of).since = 12050;

    t.add("cuLaunchKernel", kernel::launch);
    t.add("cuLaunchKernelEx", kernel::launch_configured).since = 11060;
    t.add(
        "cuLaunchCooperativeKernel",
        |d: &mut Driver, f, x, y, z, a, b, c, shared, on, params| {
            kernel::launch(d, f, x, y, z, a, b, c, shared, on, params, 0)
        },
    );

    t.add("cuTexObjectCreate", texture::create);
    t.add("cuTexObjectGetResourceDesc", texture::resource);
    t.add("cuTexObjectDestroy", texture::destroy);
    t.add("cuTensorMapReplaceAddress", texture::point_map).since = 12000;
    t.add(
        "cuTensorMapEncodeTiled",
        |d: &mut Driver,
         map,
         _: u32,
         _: u32,
         address,
         _: u64,
         _: u64,
         _: u64,
         _: u64,
         _: u32,
         _: u32,
         _: u32,
         _: u32| { texture::encode_map(d, map, address) },
    )
    .since = 12000;
}

fn graphs(t: &mut Table) {
    t.add("cuStreamBeginCapture_v2", capture::begin);
    t.add("cuStreamEndCapture", capture::end);
    t.add("cuStreamIsCapturing", capture::status);
    t.add("cuStreamGetCaptureInfo_v2", |d: &mut Driver, stream, state, id, graph, nodes, count| {
        capture::info(d, stream, state, id, graph, nodes, Out::from_word(0), count)
    });
    t.add("cuStreamGetCaptureInfo_v3", capture::info).since = 12030;

    t.add("cuGraphCreate", graph::create);
    t.add("cuGraphClone", graph::clone);
    t.add("cuGraphDestroy", graph::destroy);
    t.add("cuGraphGetNodes", graph::nodes);
    t.add("cuGraphNodeGetType", graph::kind);
    t.add("cuGraphAddEmptyNode", graph::add_empty);
    t.add("cuGraphAddChildGraphNode", graph::add_child);
    t.add("cuGraphChildGraphNodeGetGraph", graph::operand);
    t.add("cuGraphMemAllocNodeGetParams", graph::allocation);
    t.add("cuGraphMemFreeNodeGetParams", graph::operand);
    t.add("cuGraphAddHostNode", graph::add::<HostCall>);
    t.add("cuGraphHostNodeGetParams", graph::params::<HostCall>);
    t.add("cuGraphAddKernelNode_v2", graph::add::<Request>).since = 12000;
    t.add("cuGraphKernelNodeGetParams_v2", graph::params::<Request>).since = 12000;
    t.add("cuGraphKernelNodeSetParams_v2", graph::set_params::<Request>).since = 12000;
    t.add("cuGraphExecKernelNodeSetParams_v2", graph::set_executable_params::<Request>).since =
        12000;
    moving_nodes::<Volume>(
        t,
        [
            "cuGraphAddMemcpyNode",
            "cuGraphMemcpyNodeGetParams",
            "cuGraphMemcpyNodeSetParams",
            "cuGraphExecMemcpyNodeSetParams",
        ],
    );
    moving_nodes::<Fill>(
        t,
        [
            "cuGraphAddMemsetNode",
            "cuGraphMemsetNodeGetParams",
            "cuGraphMemsetNodeSetParams",
            "cuGraphExecMemsetNodeSetParams",
        ],
    );

    t.add("cuGraphInstantiateWithFlags", graph::instantiate).since = 11040;
    t.add("cuGraphInstantiateWithParams", |d: &mut Driver, out, graph, params: Out<u32>| {
        const RESULT: u64 = 6;
        params.put_at(RESULT, 0).and_then(|()| graph::instantiate(d, out, graph, 0))
    })
    .since = 12000;
    t.add("cuGraphExecUpdate_v2", graph::update).since = 12000;
    t.add("cuGraphUpload", graph::upload);
    t.add("cuGraphLaunch", graph::launch);
    t.add("cuGraphExecDestroy", graph::destroy_executable);
}

/// The calls for copies and memsets in graphs, two of which end with a context.
fn moving_nodes<P: graph::Params>(
    t: &mut Table,
    [add, get, set, set_executable]: [&'static str; 4],
) {
    t.add(add, |d: &mut Driver, out, graph, after, count, params, _: u64| {
        graph::add::<P>(d, out, graph, after, count, params)
    });
    t.add(get, graph::params::<P>);
    t.add(set, graph::set_params::<P>);
    t.add(set_executable, |d: &mut Driver, executable, node, params, _: u64| {
        graph::set_executable_params::<P>(d, executable, node, params)
    });
}

fn allocation(t: &mut Table) {
    t.add("cuMemGetInfo_v2", memory::info);
    t.add("cuMemAlloc_v2", memory::alloc);
    t.add("cuMemFree_v2", memory::free);
    t.add("cuMemAllocPitch_v2", memory::alloc_pitched);
    t.add("cuMemGetAddressRange_v2", pointer::range);
    t.add("cuIpcGetMemHandle", pointer::ipc_handle);
    t.add("cuMemHostAlloc", memory::host_alloc);
    t.add("cuMemAllocHost_v2", |d: &mut Driver, out, bytes| memory::host_alloc(d, out, bytes, 0));
    t.add("cuMemFreeHost", memory::free_host);
    t.add("cuMemHostRegister_v2", memory::register);
    t.add("cuMemHostUnregister", memory::unregister);
    t.add("cuMemHostGetDevicePointer_v2", memory::device_pointer);

    t.add("cuMemAllocAsync", pool::alloc).since = 11020;
    t.add("cuMemAllocFromPoolAsync", pool::alloc_from).since = 11020;
    t.add("cuMemFreeAsync", pool::free).since = 11020;
    t.add("cuMemPoolCreate", pool::create).since = 11020;
    t.add("cuMemPoolDestroy", pool::destroy).since = 11020;
    t.add("cuMemPoolTrimTo", pool::trim).since = 11020;
    t.add("cuMemPoolSetAttribute", pool::set_attribute).since = 11020;
    t.add("cuMemPoolGetAttribute", pool::attribute).since = 11020;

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
    t.add("cuMemcpyPeer", |d: &mut Driver, to, _: u64, from, _: u64, bytes| {
        copy::now(Device, Device)(d, to, from, bytes)
    });
    t.add("cuMemcpyPeerAsync", |d: &mut Driver, to, _: u64, from, _: u64, bytes, on| {
        copy::queued(Device, Device)(d, to, from, bytes, on)
    });
    for name in ["cuMemcpy2D_v2", "cuMemcpy2DUnaligned_v2"] {
        t.add(name, |d: &mut Driver, what: In<_>| copy::rectangle(d, what, None));
    }
    t.add("cuMemcpy2DAsync_v2", |d: &mut Driver, what: In<_>, on| {
        copy::rectangle(d, what, Some(on))
    });
    t.add("cuMemcpy3D_v2", |d: &mut Driver, what: In<Volume>| what.at(0)?.issue(d, None));
    t.add("cuMemcpy3DAsync_v2", |d: &mut Driver, what: In<Volume>, on| {
        what.at(0)?.issue(d, Some(on))
    });
    t.add(
        "cuMemcpyBatchAsync",
        |d: &mut Driver, to, from, sizes, count, _: u64, _: u64, _: u64, _: u64, on| {
            copy::batch(d, [to, from, sizes], count, on)
        },
    )
    .since = 12080;
    t.add(
        "cuMemcpyBatchAsync_v2",
        |d: &mut Driver, to, from, sizes, count, _: u64, _: u64, _: u64, on| {
            copy::batch(d, [to, from, sizes], count, on)
        },
    )
    .since = 13000;

    for (size, [now, queued, now_2d, queued_2d]) in [
        (1, ["cuMemsetD8_v2", "cuMemsetD8Async", "cuMemsetD2D8_v2", "cuMemsetD2D8Async"]),
        (2, ["cuMemsetD16_v2", "cuMemsetD16Async", "cuMemsetD2D16_v2", "cuMemsetD2D16Async"]),
        (4, ["cuMemsetD32_v2", "cuMemsetD32Async", "cuMemsetD2D32_v2", "cuMemsetD2D32Async"]),
    ] {
        t.add(now, move |d: &mut Driver, address, value, count| {
            Fill::linear(address, value, size, count).issue(d, None)
        });
        t.add(queued, move |d: &mut Driver, address, value, count, on| {
            Fill::linear(address, value, size, count).issue(d, Some(on))
        });
        t.add(now_2d, move |d: &mut Driver, address, pitch, value, width, height| {
            Fill { address, pitch, value, size, width, height }.issue(d, None)
        });
        t.add(queued_2d, move |d: &mut Driver, address, pitch, value, width, height, on| {
            Fill { address, pitch, value, size, width, height }.issue(d, Some(on))
        });
    }
    t.add("cuStreamWriteValue32_v2", |d: &mut Driver, on, address, value, _: u32| {
        Fill::linear(address, value, 4, 1).issue(d, Some(on))
    })
    .since = 11070;
}
