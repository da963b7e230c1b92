// As much of NVML as makes vLLM choose its CUDA platform. NVML sees every GPU, visible or not.
#include <cstdio>

#include "gpu.h"

constexpr int kSuccess = 0, kInvalidArgument = 2;

extern "C" {

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }
int nvmlInitWithFlags(unsigned) { return kSuccess; }
int nvmlShutdown() { return kSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
    *count = kGpus;
    return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, intptr_t* handle) {
    *handle = gpu + 1;
    return gpu < kGpus ? kSuccess : kInvalidArgument;
}

int nvmlDeviceGetName(intptr_t, char* name, unsigned size) {
    snprintf(name, size, "Stand-in H100");
    return kSuccess;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t, int* major, int* minor) {
    *major = 9;
    *minor = 0;
    return kSuccess;
}
}
