// Devices, contexts, faults and memory.
#include "gpu.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

Pace stand_in_pace;
Counts stand_in_counts;
thread_local int current_gpu = kNoGpu;
std::atomic<bool> has_context[kGpus];

namespace {
// Never destroyed, since threads may outlive `main`.
std::mutex& mutex = *new std::mutex;
auto& ranges = *new std::map<uintptr_t, Range>;
std::string& first_fault = *new std::string;

// Read once, as CUDA does.
const std::vector<int>& visible() {
    static const auto& gpus = *new std::vector<int>([] {
        const char* setting = getenv("CUDA_VISIBLE_DEVICES");
        std::istringstream list(setting ? setting : "0,1");
        std::vector<int> found;
        for (std::string item; getline(list, item, ',') && atoi(item.c_str()) < kGpus;)
            found.push_back(atoi(item.c_str()));
        return found;
    }());
    return gpus;
}

char* map_memory(size_t size, int access) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return static_cast<char*>(mmap(nullptr, size, access, flags, -1, 0));
}

// So that a GPU address just past one allocation is never within the next.
constexpr size_t kGuardBytes = 4096;

void* add_gpu_range(char* bytes, size_t size, int gpu) {
    char* start = map_memory(size + kGuardBytes, PROT_NONE);
    add_range({uintptr_t(start), size, gpu, bytes});
    return start;
}
}  // namespace

int visible_gpus() { return visible().size(); }

int gpu_of(int ordinal) {
    return 0 <= ordinal && ordinal < visible_gpus() ? visible()[ordinal] : kNoGpu;
}

int ordinal_of(int gpu) {
    return std::find(visible().begin(), visible().end(), gpu) - visible().begin();
}

void fault(const std::string& message) {
    std::lock_guard lock(mutex);
    if (!first_fault.empty()) return;
    first_fault = message;
    fprintf(stderr, "stand-in GPU: %s\n", message.c_str());
}

CUresult sticky_error() {
    std::lock_guard lock(mutex);
    return first_fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}

void* allocate(size_t size, int gpu) {
    char* bytes = map_memory(size, PROT_READ | PROT_WRITE);
    if (gpu != kNoGpu) return add_gpu_range(bytes, size, gpu);
    add_range({uintptr_t(bytes), size, kNoGpu, bytes});
    return bytes;
}

bool add_range(const Range& range) {
    std::lock_guard lock(mutex);
    auto after = ranges.lower_bound(range.start + range.size);
    if (after != ranges.begin()) {
        const Range& before = std::prev(after)->second;
        if (before.start + before.size > range.start) return false;
    }
    ranges[range.start] = range;
    return true;
}

bool remove_range(uintptr_t start, bool unmap) {
    std::lock_guard lock(mutex);
    auto removed = ranges.extract(start);
    if (removed && unmap) munmap(removed.mapped().bytes, removed.mapped().size);
    return bool(removed);
}

std::optional<Range> find_range(uintptr_t address) {
    std::lock_guard lock(mutex);
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return {};
    const Range& range = std::prev(after)->second;
    return address < range.start + range.size ? std::optional(range) : std::nullopt;
}

extern "C" {

char* stand_in_reach(uintptr_t address, size_t size, int gpu) {
    auto range = find_range(address);
    if (!range || address + size > range->start + range->size)
        fault("access to memory that is neither allocated nor pinned");
    else if (range->gpu != kNoGpu && range->gpu != gpu)
        fault("access to the memory of another GPU");
    else
        return range->bytes + (address - range->start);
    return nullptr;
}

// Gives host memory an address on a GPU, so that a model on the CPU can compute on it.
void* stand_in_adopt(char* bytes, size_t size, int ordinal) {
    return add_gpu_range(bytes, size, gpu_of(ordinal));
}

int stand_in_gpu_of(int ordinal) { return gpu_of(ordinal); }

void stand_in_fault(const char* message) { fault(message); }

// A real GPU stays broken. This one is mended, so that the next test can run.
void stand_in_take_fault(char* message, size_t size) {
    std::lock_guard lock(mutex);
    snprintf(message, size, "%s", first_fault.c_str());
    first_fault.clear();
}
}
