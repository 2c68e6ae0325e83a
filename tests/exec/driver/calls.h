/* The part of the driver API that the programs use, so that they build without CUDA's headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A device address or a handle. */
typedef uint64_t u64;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NOT_SUPPORTED = 801 };
enum { HOST = 1, DEVICE = 2, UNIFIED = 4 };
enum { PER_THREAD_STREAM = 2 };

typedef struct {
    size_t x, y;
    unsigned kind;
    u64 host, device, array;
    size_t pitch;
} end_2d;
typedef struct {
    end_2d from, to;
    size_t width, height;
} copy_2d;
typedef struct {
    size_t x, y, z, level;
    unsigned kind;
    u64 host, device, array[2];
    size_t pitch, height;
} end_3d;
typedef struct {
    end_3d from, to;
    size_t width, height, depth;
} copy_3d;
typedef struct {
    unsigned grid[3], block[3], shared;
    u64 stream, attributes;
    unsigned attribute_count;
} launch_config;
typedef struct {
    u64 function;
    unsigned grid[3], block[3], shared;
    void **params, **extra;
    u64 kernel, context;
} kernel_node;
typedef struct {
    u64 address, pitch;
    unsigned value, size;
    size_t width, height;
} memset_node;
typedef struct {
    unsigned kind;
    u64 address;
    unsigned format, channels;
    size_t sizes[3];
    unsigned rest[23];
} resource;
/* The start of both CUmemAllocationProp and CUmemPoolProps. */
typedef struct {
    unsigned kind, handle_types, location[2], rest[18];
} memory_properties;
typedef struct {
    _Alignas(128) u64 words[16];
} tensor_map;

#define SHAPE unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned
#define NEW_NODE u64 *, u64, const u64 *, size_t

/* Each with the ending of its exported name, and of its form with a stream for each thread. */
#define CALLS(X)                                                                                 \
    X(cuInit, "", "", unsigned)                                                                  \
    X(cuDevicePrimaryCtxRetain, "", "", u64 *, int)                                              \
    X(cuDevicePrimaryCtxReset, "_v2", "", int)                                                   \
    X(cuCtxCreate, "_v4", "", u64 *, const void *, unsigned, int)                                \
    X(cuCtxDestroy, "_v2", "", u64)                                                              \
    X(cuCtxSetCurrent, "", "", u64)                                                              \
    X(cuIpcGetMemHandle, "", "", u64 *, u64)                                                     \
    X(cuStreamWaitValue32, "_v2", "_ptsz", u64, u64, unsigned, unsigned)                         \
    X(cuCtxSynchronize, "", "", u64)                                                             \
    X(cuStreamCreate, "", "", u64 *, unsigned)                                                   \
    X(cuStreamDestroy, "_v2", "", u64)                                                           \
    X(cuStreamSynchronize, "", "_ptsz", u64)                                                     \
    X(cuStreamWaitEvent, "", "_ptsz", u64, u64, unsigned)                                        \
    X(cuStreamWriteValue32, "_v2", "_ptsz", u64, u64, unsigned, unsigned)                        \
    X(cuEventCreate, "", "", u64 *, unsigned)                                                    \
    X(cuEventRecord, "", "_ptsz", u64, u64)                                                      \
    X(cuEventDestroy, "_v2", "", u64)                                                            \
    X(cuMemGetInfo, "_v2", "", size_t *, size_t *)                                               \
    X(cuMemAlloc, "_v2", "", u64 *, size_t)                                                      \
    X(cuMemAllocPitch, "_v2", "", u64 *, size_t *, size_t, size_t, unsigned)                     \
    X(cuMemFree, "_v2", "", u64)                                                                 \
    X(cuMemAllocAsync, "", "_ptsz", u64 *, size_t, u64)                                          \
    X(cuMemAllocFromPoolAsync, "", "_ptsz", u64 *, size_t, u64, u64)                             \
    X(cuMemFreeAsync, "", "_ptsz", u64, u64)                                                     \
    X(cuMemPoolCreate, "", "", u64 *, const memory_properties *)                                 \
    X(cuDeviceGetDefaultMemPool, "", "", u64 *, int)                                             \
    X(cuMemPoolGetAttribute, "", "", u64, unsigned, u64 *)                                       \
    X(cuMemPoolSetAttribute, "", "", u64, unsigned, u64 *)                                       \
    X(cuMemHostAlloc, "", "", u64 *, size_t, unsigned)                                           \
    X(cuMemHostRegister, "_v2", "", void *, size_t, unsigned)                                    \
    X(cuMemGetAddressRange, "_v2", "", u64 *, size_t *, u64)                                     \
    X(cuPointerGetAttribute, "", "", void *, unsigned, u64)                                      \
    X(cuPointerGetAttributes, "", "", unsigned, const unsigned *, void **, u64)                  \
    X(cuMemCreate, "", "", u64 *, size_t, const memory_properties *, u64)                        \
    X(cuMemAddressReserve, "", "", u64 *, size_t, size_t, u64, u64)                              \
    X(cuMemMap, "", "", u64, size_t, size_t, u64, u64)                                           \
    X(cuMemSetAccess, "", "", u64, size_t, const unsigned *, size_t)                             \
    X(cuMemcpy, "", "_ptds", u64, u64, size_t)                                                   \
    X(cuMemcpyHtoD, "_v2", "_ptds", u64, u64, size_t)                                            \
    X(cuMemcpyDtoH, "_v2", "_ptds", u64, u64, size_t)                                            \
    X(cuMemcpyDtoD, "_v2", "_ptds", u64, u64, size_t)                                            \
    X(cuMemcpyAsync, "", "_ptsz", u64, u64, size_t, u64)                                         \
    X(cuMemcpyHtoDAsync, "_v2", "_ptsz", u64, u64, size_t, u64)                                  \
    X(cuMemcpyDtoHAsync, "_v2", "_ptsz", u64, u64, size_t, u64)                                  \
    X(cuMemcpyDtoDAsync, "_v2", "_ptsz", u64, u64, size_t, u64)                                  \
    X(cuMemcpyPeer, "", "_ptds", u64, u64, u64, u64, size_t)                                     \
    X(cuMemcpyPeerAsync, "", "_ptsz", u64, u64, u64, u64, size_t, u64)                           \
    X(cuMemcpy2D, "_v2", "_ptds", const copy_2d *)                                               \
    X(cuMemcpy2DUnaligned, "_v2", "_ptds", const copy_2d *)                                      \
    X(cuMemcpy2DAsync, "_v2", "_ptsz", const copy_2d *, u64)                                     \
    X(cuMemcpy3D, "_v2", "_ptds", const copy_3d *)                                               \
    X(cuMemcpy3DAsync, "_v2", "_ptsz", const copy_3d *, u64)                                     \
    X(cuMemcpyBatchAsync, "_v2", "_ptsz", u64 *, u64 *, size_t *, size_t, unsigned *, size_t *,  \
      size_t, u64)                                                                               \
    X(cuMemsetD8, "_v2", "_ptds", u64, unsigned, size_t)                                         \
    X(cuMemsetD16, "_v2", "_ptds", u64, unsigned, size_t)                                        \
    X(cuMemsetD32, "_v2", "_ptds", u64, unsigned, size_t)                                        \
    X(cuMemsetD8Async, "", "_ptsz", u64, unsigned, size_t, u64)                                  \
    X(cuMemsetD16Async, "", "_ptsz", u64, unsigned, size_t, u64)                                 \
    X(cuMemsetD32Async, "", "_ptsz", u64, unsigned, size_t, u64)                                 \
    X(cuMemsetD2D8, "_v2", "_ptds", u64, size_t, unsigned, size_t, size_t)                       \
    X(cuMemsetD2D16, "_v2", "_ptds", u64, size_t, unsigned, size_t, size_t)                      \
    X(cuMemsetD2D32, "_v2", "_ptds", u64, size_t, unsigned, size_t, size_t)                      \
    X(cuMemsetD2D8Async, "", "_ptsz", u64, size_t, unsigned, size_t, size_t, u64)                \
    X(cuMemsetD2D16Async, "", "_ptsz", u64, size_t, unsigned, size_t, size_t, u64)               \
    X(cuMemsetD2D32Async, "", "_ptsz", u64, size_t, unsigned, size_t, size_t, u64)               \
    X(cuModuleLoadData, "", "", u64 *, const void *)                                             \
    X(cuModuleGetFunction, "", "", u64 *, u64, const char *)                                     \
    X(cuModuleGetGlobal, "_v2", "", u64 *, size_t *, u64, const char *)                          \
    X(cuLibraryLoadData, "", "", u64 *, const void *, u64, u64, unsigned, u64, u64, unsigned)    \
    X(cuLibraryGetKernel, "", "", u64 *, u64, const char *)                                      \
    X(cuLibraryGetGlobal, "", "", u64 *, size_t *, u64, const char *)                            \
    X(cuLaunchKernel, "", "_ptsz", u64, SHAPE, u64, void **, void **)                            \
    X(cuLaunchKernelEx, "", "_ptsz", const launch_config *, u64, void **, void **)               \
    X(cuLaunchCooperativeKernel, "", "_ptsz", u64, SHAPE, u64, void **)                          \
    X(cuLaunchHostFunc, "", "_ptsz", u64, void (*)(void *), u64)                                 \
    X(cuTexObjectCreate, "", "", u64 *, const resource *, const void *, const void *)            \
    X(cuTexObjectDestroy, "", "", u64)                                                           \
    X(cuTensorMapEncodeTiled, "", "", tensor_map *, unsigned, unsigned, u64, const u64 *,        \
      const u64 *, const unsigned *, const unsigned *, unsigned, unsigned, unsigned, unsigned)   \
    X(cuTensorMapReplaceAddress, "", "", tensor_map *, u64)                                      \
    X(cuStreamBeginCapture, "_v2", "_ptsz", u64, unsigned)                                       \
    X(cuStreamEndCapture, "", "_ptsz", u64, u64 *)                                               \
    X(cuGraphCreate, "", "", u64 *, unsigned)                                                    \
    X(cuGraphClone, "", "", u64 *, u64)                                                          \
    X(cuGraphDestroy, "", "", u64)                                                               \
    X(cuGraphGetNodes, "", "", u64, u64 *, size_t *)                                             \
    X(cuGraphAddKernelNode, "_v2", "", NEW_NODE, const kernel_node *)                            \
    X(cuGraphAddMemcpyNode, "", "", NEW_NODE, const copy_3d *, u64)                              \
    X(cuGraphAddMemsetNode, "", "", NEW_NODE, const memset_node *, u64)                          \
    X(cuGraphAddChildGraphNode, "", "", NEW_NODE, u64)                                           \
    X(cuGraphKernelNodeSetParams, "_v2", "", u64, const kernel_node *)                           \
    X(cuGraphInstantiateWithFlags, "", "", u64 *, u64, u64)                                      \
    X(cuGraphExecKernelNodeSetParams, "_v2", "", u64, u64, const kernel_node *)                  \
    X(cuGraphExecMemcpyNodeSetParams, "", "", u64, u64, const copy_3d *, u64)                    \
    X(cuGraphExecMemsetNodeSetParams, "", "", u64, u64, const memset_node *, u64)                \
    X(cuGraphExecUpdate, "_v2", "", u64, u64, u64 *)                                             \
    X(cuGraphLaunch, "", "_ptsz", u64, u64)                                                      \
    X(cuGraphExecDestroy, "", "", u64)

#define DECLARE(name, version, per_thread, ...) int (*name)(__VA_ARGS__);
/* `cuCtxSynchronize` takes a context from CUDA 13 on, and null is right for both forms. */
extern struct driver {
    CALLS(DECLARE)
} cu;
