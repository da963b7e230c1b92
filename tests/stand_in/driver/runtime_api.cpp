// CUDA's runtime API, for torch. NVIDIA's own libcudart needs tables that the driver keeps secret.
#include <cuda_runtime_api.h>

#include <cstring>

#include "gpu.h"

namespace {
// The two APIs use the same numbers for the errors that can occur here.
cudaError_t status(CUresult result) { return cudaError_t(result); }

// Unlike the driver, the runtime gives a thread with no context that of the first GPU.
int bound_gpu() {
    if (current_gpu == kNoGpu) cudaSetDevice(0);
    return current_gpu;
}

Stream* stream_of(cudaStream_t handle) {
    bound_gpu();
    return find_stream(handle);
}

Event* event_of(cudaEvent_t handle) {
    bound_gpu();
    return reinterpret_cast<Event*>(handle);
}

template <typename T, typename Value>
cudaError_t give(T* result, Value value) {
    *result = T(value);
    return cudaSuccess;
}

constexpr size_t kMemoryBytes = size_t(80) << 30;
}  // namespace

extern "C" {

// Devices

cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDA_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return status(cuDeviceGetCount(count)); }

cudaError_t cudaGetDevice(int* ordinal) {
    return give(ordinal, current_gpu == kNoGpu ? 0 : ordinal_of(current_gpu));
}

cudaError_t cudaSetDevice(int ordinal) {
    if (gpu_of(ordinal) == kNoGpu) return cudaErrorInvalidDevice;
    has_context[current_gpu = gpu_of(ordinal)] = true;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    strcpy(properties->name, "Stand-in H100");
    properties->major = 9;
    properties->totalGlobalMem = kMemoryBytes;
    properties->multiProcessorCount = 132;
    properties->warpSize = 32;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return status(synchronize_gpu(bound_gpu())); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
    auto result = reinterpret_cast<CUdriverProcAddressQueryResult*>(found);
    return status(cuGetProcAddress(name, function, version, 0, result));
}

// Memory

cudaError_t cudaMalloc(void** address, size_t size) {
    return give(address, allocate(size, bound_gpu()));
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
    bound_gpu();
    return give(address, allocate(size, kNoGpu));
}

cudaError_t cudaFree(void* address) {
    bound_gpu();
    return address ? status(cuMemFree(CUdeviceptr(address))) : cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return give(free, *total = kMemoryBytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    *attributes = {};
    if (auto range = find_range(uintptr_t(address))) {
        bool pinned = range->gpu == kNoGpu;
        attributes->type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = pinned ? 0 : ordinal_of(range->gpu);
        attributes->devicePointer = const_cast<void*>(address);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
    Copy copy{uintptr_t(target), uintptr_t(source), size};
    if (!find_range(copy.target) || !find_range(copy.source))
        return status(copy_now(stream_of(stream), copy));
    enqueue_copies(stream_of(stream), {copy});
    return cudaSuccess;
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    return give(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
    bound_gpu();
    return status(cuStreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return status(synchronize(stream_of(stream)));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (auto mark = event_of(event)->mark)
        enqueue(stream_of(stream), [mark](double ready) { return std::max(ready, wait_for(*mark)); });
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    return give(event, new Event{bound_gpu(), !(flags & cudaEventDisableTiming)});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event_of(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    if (event_of(event)->gpu != gpu_of(stream_of(stream))) return cudaErrorInvalidResourceHandle;
    return give(&event_of(event)->mark, record(stream_of(stream)));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    auto mark = event_of(event)->mark;
    return mark && !query(*mark) ? cudaErrorNotReady : status(sticky_error());
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (auto mark = event_of(event)->mark) wait_for(*mark);
    return status(sticky_error());
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
    Event *began = event_of(first), *ended = event_of(second);
    if (!(began->timed && began->mark && ended->timed && ended->mark))
        return cudaErrorInvalidResourceHandle;
    if (!query(*began->mark) || !query(*ended->mark)) return cudaErrorNotReady;
    return give(milliseconds, 1e3 * (wait_for(*ended->mark) - wait_for(*began->mark)));
}

// There are no CUDA graphs.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* capture) {
    return give(capture, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* capture,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
    return cudaStreamIsCapturing(stream, capture);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

// Every `kernel<<<...>>>` begins with this, and is not launched if it fails.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) {
    fault("only Triton's kernels can run here: torch's need `TorchOnCpu`");
    return 1;
}
}
