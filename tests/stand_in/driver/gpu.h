// Two GPUs that do not exist. The API files translate CUDA's calls into these.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

// Python reads and writes these two through ctypes. See `controls.py`.
struct Pace {
    // With a link rate, streams run eagerly and on time. With none, as late as they may.
    double link_bytes_per_s;
    double drive_bytes_per_s;
    // The model fills every SM, and a kernel can start only at multiples of this.
    double kernel_gap_s;
    // Transfers and kernels take their time and leave memory as it is.
    bool skips_bytes;
};
struct Counts {
    std::atomic<int64_t> launches, batches, batches_in_any_order, largest_batch_bytes;
    std::atomic<int64_t> registered_transfers, bounced_transfers, registered_buffers;
};
extern "C" Pace stand_in_pace;
extern "C" Counts stand_in_counts;

// GPUs are known by their physical number. CUDA's ordinals count the visible ones.
constexpr int kGpus = 2, kNoGpu = -1;
int visible_gpus();
int gpu_of(int ordinal);
int ordinal_of(int gpu);

// The GPU whose primary context is the calling thread's. A new thread has none.
extern thread_local int current_gpu;
extern std::atomic<bool> has_context[kGpus];

// An error on the GPU itself. As in CUDA, every later wait fails with it.
void fault(const std::string& message);
CUresult sticky_error();

// A GPU's addresses are not the host's: its bytes lie at `bytes`. Pinned memory has no GPU.
struct Range {
    uintptr_t start;
    size_t size;
    int gpu;
    char* bytes;
};
void* allocate(size_t size, int gpu);
bool add_range(const Range& range);
bool remove_range(uintptr_t start, bool unmap);
std::optional<Range> find_range(uintptr_t address);
// The bytes at an address as that GPU sees them. Faults, and gives null, if it cannot.
extern "C" char* stand_in_reach(uintptr_t address, size_t size, int gpu);

double now();
void sleep_until(double time);
// Something that serves one transfer at a time. Returns when this one will end.
struct Timeline {
    double reserve(double ready, double seconds);
    std::atomic<double> free_at;
};

// Work is told when its stream was ready for it, and returns when it ended.
using Work = std::function<double(double ready)>;
struct Stream;
struct Mark;
struct Event {
    int gpu;
    bool timed;
    std::shared_ptr<Mark> mark;
};
Stream* new_stream(int gpu);
void destroy_stream(Stream* stream);
// Null stands for the current context's default stream, so without a context it gives null.
Stream* find_stream(CUstream handle);
int gpu_of(const Stream* stream);
void enqueue(Stream* stream, Work work);
std::shared_ptr<Mark> record(Stream* stream);
bool query(const Mark& mark);
// Returns the time at which the stream got there.
double wait_for(const Mark& mark);
CUresult synchronize(Stream* stream);
CUresult synchronize_gpu(int gpu);

struct Copy {
    uintptr_t target, source;
    size_t size;
};
void enqueue_copies(Stream* stream, std::vector<Copy> copies);
// A copy that may involve pageable memory, and so has ended when the call returns.
CUresult copy_now(Stream* stream, const Copy& copy);
