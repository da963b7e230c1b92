// CUDA's driver API, as far as Strata, torch, Triton, kvikio and vLLM use it.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>

#include "gpu.h"

#define NEEDS_CONTEXT \
    if (current_gpu == kNoGpu) return CUDA_ERROR_INVALID_CONTEXT

namespace {
// A module is its one kernel. Python says how many bytes each of its arguments has.
struct Kernel {
    int gpu;
    std::vector<int> argument_bytes;
};
using Interpreter = void (*)(Kernel*, int gpu, unsigned programs, const uint64_t* arguments);
Interpreter interpret;
// What a kernel takes on a paced GPU: about 64 MiB at the speed of an H100's memory.
constexpr double kKernelSeconds = 50e-6;

thread_local std::vector<int> pushed_gpus;

CUcontext context_of(int gpu) { return reinterpret_cast<CUcontext>(intptr_t(gpu + 1)); }
int gpu_of_context(CUcontext context) { return reinterpret_cast<intptr_t>(context) - 1; }

template <typename T, typename Value>
CUresult give(T* result, Value value) {
    *result = T(value);
    return CUDA_SUCCESS;
}

CUresult copy_batch_of_cuda_12(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes,
                               size_t count, CUmemcpyAttributes* attributes, size_t* firsts,
                               size_t attribute_count, size_t*, CUstream stream) {
    return cuMemcpyBatchAsync(targets, sources, sizes, count, attributes, firsts, attribute_count,
                              stream);
}
}  // namespace

extern "C" {

void stand_in_set_interpreter(Interpreter interpreter) { interpret = interpreter; }

void stand_in_describe_kernel(Kernel* kernel, const int* argument_bytes, int count) {
    kernel->argument_bytes.assign(argument_bytes, argument_bytes + count);
}

// Holds a stream up, as a long kernel would.
void stand_in_keep_busy(CUstream stream, double seconds) {
    enqueue(find_stream(stream), [seconds](double ready) {
        sleep_until(ready + seconds);
        return ready + seconds;
    });
}

// Devices and contexts

CUresult cuInit(unsigned) { return visible_gpus() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return give(count, visible_gpus()); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return gpu_of(ordinal) == kNoGpu ? CUDA_ERROR_INVALID_DEVICE : give(device, ordinal);
}

CUresult cuDeviceGetPCIBusId(char* address, int size, CUdevice device) {
    snprintf(address, size, "0000:%02X:00.0", 0xA0 + gpu_of(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, 9);
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, 227 << 10);
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return give(value, 1 << 16);
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return give(value, 32);
        default: return give(value, 0);
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    has_context[gpu_of(device)] = true;
    return give(context, context_of(gpu_of(device)));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    *flags = 0;
    return give(active, has_context[gpu_of(device)].load());
}

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, context_of(current_gpu)); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current_gpu, gpu_of_context(context)); }

CUresult cuCtxPushCurrent(CUcontext context) {
    pushed_gpus.push_back(current_gpu);
    return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    if (pushed_gpus.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) cuCtxGetCurrent(context);
    current_gpu = pushed_gpus.back();
    pushed_gpus.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
    NEEDS_CONTEXT;
    return give(device, ordinal_of(current_gpu));
}

CUresult cuCtxSynchronize() {
    NEEDS_CONTEXT;
    return synchronize_gpu(current_gpu);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    switch (error) {
        case CUDA_ERROR_INVALID_CONTEXT: return give(name, "CUDA_ERROR_INVALID_CONTEXT");
        case CUDA_ERROR_INVALID_HANDLE: return give(name, "CUDA_ERROR_INVALID_HANDLE");
        case CUDA_ERROR_ILLEGAL_ADDRESS: return give(name, "CUDA_ERROR_ILLEGAL_ADDRESS");
        default: return give(name, "CUDA_ERROR_UNKNOWN");
    }
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

// Memory

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    NEEDS_CONTEXT;
    if (getenv("STAND_IN_GPU_IS_FULL")) return CUDA_ERROR_OUT_OF_MEMORY;
    return give(address, allocate(size, current_gpu));
}

CUresult cuMemFree(CUdeviceptr address) {
    if (CUresult error = cuCtxSynchronize()) return error;
    return remove_range(address, true) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostRegister(void* start, size_t size, unsigned) {
    NEEDS_CONTEXT;
    bool added = add_range({uintptr_t(start), size, kNoGpu, static_cast<char*>(start)});
    return added ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}

CUresult cuMemHostUnregister(void* start) {
    NEEDS_CONTEXT;
    bool removed = remove_range(uintptr_t(start), false);
    return removed ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
    NEEDS_CONTEXT;
    auto range = find_range(address);
    if (!range) return CUDA_ERROR_NOT_FOUND;
    *size = range->size;
    return give(start, range->start);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    auto range = find_range(address);
    if (!range) return CUDA_ERROR_INVALID_VALUE;
    bool pinned = range->gpu == kNoGpu;
    switch (attribute) {
        case CU_POINTER_ATTRIBUTE_CONTEXT:
            return give(static_cast<CUcontext*>(value), context_of(range->gpu));
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            return give(static_cast<int*>(value), pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            return give(static_cast<int*>(value), pinned ? 0 : ordinal_of(range->gpu));
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
            return give(static_cast<CUdeviceptr*>(value), address);
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], attributes[i], address);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t size) {
    return copy_now(find_stream(nullptr), {target, uintptr_t(source), size});
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t size) {
    return copy_now(find_stream(nullptr), {uintptr_t(target), source, size});
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t*, size_t, CUstream stream) {
    NEEDS_CONTEXT;
    if (!count || !stream || stream == CU_STREAM_LEGACY) return CUDA_ERROR_INVALID_VALUE;
    std::vector<Copy> copies;
    int64_t size = 0;
    for (size_t i = 0; i < count; size += sizes[i++]) copies.push_back({targets[i], sources[i], sizes[i]});
    Counts& counts = stand_in_counts;
    counts.batches++;
    counts.batches_in_any_order += attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
    counts.largest_batch_bytes = std::max<int64_t>(counts.largest_batch_bytes, size);
    enqueue_copies(find_stream(stream), std::move(copies));
    return CUDA_SUCCESS;
}

// Streams and kernels

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
    NEEDS_CONTEXT;
    // A blocking stream would wait for the default one, which is not modelled.
    if (!(flags & CU_STREAM_NON_BLOCKING)) return CUDA_ERROR_NOT_SUPPORTED;
    return give(stream, new_stream(current_gpu));
}

CUresult cuStreamDestroy(CUstream stream) {
    destroy_stream(find_stream(stream));
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) { return synchronize(find_stream(stream)); }

CUresult cuModuleLoadData(CUmodule* module, const void*) {
    NEEDS_CONTEXT;
    return give(module, new Kernel{current_gpu});
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char*) {
    return give(kernel, module);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** pointers, void**) {
    NEEDS_CONTEXT;
    auto kernel = reinterpret_cast<Kernel*>(function);
    Stream* stream = find_stream(config->hStream);
    if (kernel->gpu != current_gpu || gpu_of(stream) != current_gpu) return CUDA_ERROR_INVALID_HANDLE;
    std::vector<uint64_t> arguments(kernel->argument_bytes.size());
    for (size_t i = 0; i < arguments.size(); i++)
        memcpy(&arguments[i], pointers[i], kernel->argument_bytes[i]);
    stand_in_counts.launches++;
    enqueue(stream, [kernel, arguments, programs = config->gridDimX](double ready) {
        double gap = stand_in_pace.kernel_gap_s;
        double end = (gap ? std::ceil(ready / gap) * gap : ready) + kKernelSeconds;
        sleep_until(end);
        if (stand_in_pace.skips_bytes) return end;
        interpret(kernel, kernel->gpu, programs, arguments.data());
        return now();
    });
    return CUDA_SUCCESS;
}

// The header's macros turn each name into the symbol of its newest version.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
#define ENTRY(name) {#name, reinterpret_cast<void*>(name)}
    static const auto& entries = *new std::map<std::string, void*>{
        ENTRY(cuInit),            ENTRY(cuDriverGetVersion),   ENTRY(cuGetProcAddress),
        ENTRY(cuGetErrorName),    ENTRY(cuGetErrorString),     ENTRY(cuDeviceGet),
        ENTRY(cuDeviceGetCount),  ENTRY(cuDeviceGetPCIBusId),  ENTRY(cuDeviceGetAttribute),
        ENTRY(cuCtxGetCurrent),   ENTRY(cuCtxSetCurrent),      ENTRY(cuDevicePrimaryCtxRetain),
        ENTRY(cuCtxPushCurrent),  ENTRY(cuCtxPopCurrent),      ENTRY(cuDevicePrimaryCtxGetState),
        ENTRY(cuCtxGetDevice),    ENTRY(cuCtxSynchronize),     ENTRY(cuMemAlloc),
        ENTRY(cuMemFree),         ENTRY(cuMemHostRegister),    ENTRY(cuMemHostUnregister),
        ENTRY(cuMemcpyHtoD),      ENTRY(cuMemcpyDtoH),         ENTRY(cuMemcpyBatchAsync),
        ENTRY(cuStreamDestroy),   ENTRY(cuStreamSynchronize),  ENTRY(cuStreamCreateWithPriority),
        ENTRY(cuLaunchKernelEx),  ENTRY(cuMemGetAddressRange), ENTRY(cuPointerGetAttribute),
    };
    auto entry = entries.find(name);
    *function = entry == entries.end() ? nullptr : entry->second;
    if (!strcmp(name, "cuMemcpyBatchAsync") && version < 13000)
        *function = reinterpret_cast<void*>(copy_batch_of_cuda_12);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
}
