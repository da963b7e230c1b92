// cuFile, for kvikio, and the paced drive behind both it and O_DIRECT.
#include <cufile.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "gpu.h"

namespace {
Timeline drive;
std::mutex& mutex = *new std::mutex;
auto& registered_sizes = *new std::map<const void*, size_t>;
constexpr CUfileError_t kSuccess{CU_FILE_SUCCESS};

bool is_set(const char* variable, const char* value) {
    const char* setting = getenv(variable);
    return setting && !strcmp(setting, value);
}

// The ways in which cuFile has been seen to fail.
bool misbehaves(const char* how) { return is_set("STAND_IN_CUFILE", how); }

template <typename Read>
ssize_t read_at_pace(size_t size, Read read) {
    double rate = stand_in_pace.drive_bytes_per_s;
    if (!rate) return read();
    double end = drive.reserve(now(), size / rate);
    ssize_t moved = stand_in_pace.skips_bytes ? size : read();
    sleep_until(end);
    return moved;
}

// Only the very address that was registered avoids the bounce through cuFile's own buffers.
char* transfer_bytes(const void* base, off_t offset, size_t size) {
    std::lock_guard lock(mutex);
    auto known = registered_sizes.find(base);
    bool registered = known != registered_sizes.end() && offset + size <= known->second;
    (registered ? stand_in_counts.registered_transfers : stand_in_counts.bounced_transfers)++;
    return stand_in_reach(uintptr_t(base) + offset, size, current_gpu);
}

int descriptor(CUfileHandle_t handle) { return reinterpret_cast<intptr_t>(handle); }
}  // namespace

extern "C" {

// What Python's `os.preadv` calls.
ssize_t preadv64v2(int fd, const iovec* parts, int count, off64_t offset, int flags) {
    static auto real = reinterpret_cast<decltype(&preadv64v2)>(dlsym(RTLD_NEXT, "preadv64v2"));
    return read_at_pace(parts->iov_len, [&] { return real(fd, parts, count, offset, flags); });
}

CUfileError_t cuFileDriverOpen() {
    if (misbehaves("crashes at exit")) atexit([] { raise(SIGSEGV); });
    return kSuccess;
}

CUfileError_t cuFileDriverClose() { return kSuccess; }

CUfileError_t cuFileGetVersion(int* version) {
    *version = 1150;
    return kSuccess;
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t* properties) {
    *properties = {};
    if (misbehaves("falls back") || !is_set("CUFILE_ALLOW_COMPAT_MODE", "false"))
        properties->nvfs.dcontrolflags = 1 << CU_FILE_ALLOW_COMPAT_MODE;
    return kSuccess;
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t* handle, CUfileDescr_t* file) {
    if (misbehaves("aborts")) abort();
    while (misbehaves("hangs")) pause();
    if (misbehaves("refuses")) return {CU_FILE_INTERNAL_ERROR};
    *handle = reinterpret_cast<CUfileHandle_t>(intptr_t(file->handle.fd));
    return kSuccess;
}

void cuFileHandleDeregister(CUfileHandle_t) {}

CUfileError_t cuFileBufRegister(const void* base, size_t size, int) {
    if (misbehaves("registers nothing")) return {CU_FILE_GPU_MEMORY_PINNING_FAILED};
    std::lock_guard lock(mutex);
    if (!registered_sizes.emplace(base, size).second) return {CU_FILE_MEMORY_ALREADY_REGISTERED};
    stand_in_counts.registered_buffers++;
    return kSuccess;
}

CUfileError_t cuFileBufDeregister(const void* base) {
    std::lock_guard lock(mutex);
    if (!registered_sizes.erase(base)) return {CU_FILE_MEMORY_NOT_REGISTERED};
    stand_in_counts.registered_buffers--;
    return kSuccess;
}

ssize_t cuFileRead(CUfileHandle_t file, void* base, size_t size, off_t offset, off_t base_offset) {
    char* bytes = transfer_bytes(base, base_offset, size);
    if (!bytes) return -CU_FILE_CUDA_POINTER_INVALID;
    if (misbehaves("reads nothing")) return size;
    return read_at_pace(size, [&] { return pread(descriptor(file), bytes, size, offset); });
}

ssize_t cuFileWrite(CUfileHandle_t file, const void* base, size_t size, off_t offset,
                    off_t base_offset) {
    char* bytes = transfer_bytes(base, base_offset, size);
    if (!bytes) return -CU_FILE_CUDA_POINTER_INVALID;
    return pwrite(descriptor(file), bytes, misbehaves("writes less") ? size - 4096 : size, offset);
}
}
