// Streams and events. Each stream is a thread that runs its work only once somebody waits for it,
// so that a missing wait shows every time. On a paced link, work runs at once and takes its time.
#include <time.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "gpu.h"

// Present if the process is Python.
extern "C" {
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void*);
}

struct Stream {
    int gpu;
    std::deque<std::pair<double, Work>> work;
    // Counts of work: all that was queued, what somebody needs, and what has ended.
    uint64_t queued = 0, wanted = 0, done = 0;
    bool has_thread = false, destroyed = false;
    std::condition_variable has_work, progressed;
};

struct Mark {
    Stream* stream;
    uint64_t position;
    double time;
};

namespace {
std::mutex& mutex = *new std::mutex;
auto& streams = *new std::set<Stream*>;
Timeline to_gpu[kGpus], from_gpu[kGpus];

// Kernels run in Python, so a thread that waits for one must not keep the GIL.
struct WithoutGil {
    void* state = PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    ~WithoutGil() {
        if (state) PyEval_RestoreThread(state);
    }
};

void run(Stream* stream) {
    std::unique_lock lock(mutex);
    for (double ended = 0;; stream->progressed.notify_all()) {
        stream->has_work.wait(lock, [&] { return stream->done < stream->wanted || stream->destroyed; });
        if (stream->work.empty()) return;
        auto [queued_at, work] = std::move(stream->work.front());
        stream->work.pop_front();
        lock.unlock();
        // From the model's times and not the clock, so that a late wake-up slows nothing down.
        ended = work(std::max(ended, queued_at));
        lock.lock();
        stream->done++;
    }
}

// With the lock held.
void want(Stream* stream, uint64_t position) {
    if (position <= stream->wanted) return;
    stream->wanted = position;
    stream->has_work.notify_one();
    if (!std::exchange(stream->has_thread, true)) std::thread(run, stream).detach();
}

void add_work(Stream* stream, Work work) {
    if (stream->destroyed) return fault("use of a stream that has been destroyed");
    stream->work.emplace_back(now(), std::move(work));
    stream->queued++;
    if (stand_in_pace.link_bytes_per_s) want(stream, stream->queued);
}

bool is_on_gpu(uintptr_t address) {
    auto range = find_range(address);
    return range && range->gpu != kNoGpu;
}
}  // namespace

double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void sleep_until(double time) {
    timespec end{time_t(time), long((time - time_t(time)) * 1e9)};
    while (time > now() && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, nullptr)) {
    }
}

double Timeline::reserve(double ready, double seconds) {
    double was = free_at, end;
    do end = std::max(was, ready) + seconds;
    while (!free_at.compare_exchange_weak(was, end));
    return end;
}

Stream* new_stream(int gpu) {
    std::lock_guard lock(mutex);
    return *streams.insert(new Stream{gpu}).first;
}

// What is queued still runs. The object stays, since events may point to it.
void destroy_stream(Stream* stream) {
    std::lock_guard lock(mutex);
    want(stream, stream->queued);
    stream->destroyed = true;
    stream->has_work.notify_one();
    streams.erase(stream);
}

Stream* find_stream(CUstream handle) {
    static Stream* defaults[kGpus] = {new_stream(0), new_stream(1)};
    if (handle && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD)
        return reinterpret_cast<Stream*>(handle);
    return current_gpu == kNoGpu ? nullptr : defaults[current_gpu];
}

int gpu_of(const Stream* stream) { return stream->gpu; }

void enqueue(Stream* stream, Work work) {
    std::lock_guard lock(mutex);
    add_work(stream, std::move(work));
}

std::shared_ptr<Mark> record(Stream* stream) {
    std::lock_guard lock(mutex);
    auto mark = std::make_shared<Mark>(Mark{stream, stream->queued, now()});
    if (stream->done < stream->queued) {
        add_work(stream, [mark](double ready) { return mark->time = ready; });
        mark->position = stream->queued;
    }
    return mark;
}

// Asking starts the work, so that a caller who polls gets there in the end.
bool query(const Mark& mark) {
    std::lock_guard lock(mutex);
    want(mark.stream, mark.position);
    return mark.stream->done >= mark.position;
}

double wait_for(const Mark& mark) {
    if (query(mark)) return mark.time;
    WithoutGil released;
    std::unique_lock lock(mutex);
    mark.stream->progressed.wait(lock, [&] { return mark.stream->done >= mark.position; });
    return mark.time;
}

CUresult synchronize(Stream* stream) {
    if (!stream) return CUDA_ERROR_INVALID_CONTEXT;
    wait_for(*record(stream));
    return sticky_error();
}

CUresult synchronize_gpu(int gpu) {
    std::unique_lock lock(mutex);
    std::set<Stream*> all = streams;
    lock.unlock();
    for (Stream* stream : all)
        if (stream->gpu == gpu) synchronize(stream);
    return sticky_error();
}

// The link takes batches in the order that they reach it, whatever their streams' priorities.
// Their bytes move at the very end.
void enqueue_copies(Stream* stream, std::vector<Copy> copies) {
    enqueue(stream, [gpu = stream->gpu, copies = std::move(copies)](double ready) {
        double size = 0, rate = stand_in_pace.link_bytes_per_s, end = now();
        for (const Copy& copy : copies) size += copy.size;
        if (rate) {
            Timeline& link = (is_on_gpu(copies[0].target) ? to_gpu : from_gpu)[gpu];
            sleep_until(end = link.reserve(ready, size / rate));
        }
        for (const Copy& copy : copies) {
            char* target = stand_in_reach(copy.target, copy.size, gpu);
            char* source = stand_in_reach(copy.source, copy.size, gpu);
            if (target && source && !stand_in_pace.skips_bytes) memcpy(target, source, copy.size);
        }
        return end;
    });
}

CUresult copy_now(Stream* stream, const Copy& copy) {
    if (CUresult error = synchronize(stream)) return error;
    auto bytes = [&](uintptr_t address) {
        return is_on_gpu(address) ? stand_in_reach(address, copy.size, stream->gpu)
                                  : reinterpret_cast<char*>(address);
    };
    char *target = bytes(copy.target), *source = bytes(copy.source);
    if (target && source) memcpy(target, source, copy.size);
    return sticky_error();
}
