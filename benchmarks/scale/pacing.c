/* Preloaded into every server process. One drive, one link and one GPU are shared through a mapped
 * file, and each does its work in order of arrival. A direct read or write really happens, and then
 * lasts until the modelled drive would have ended it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/types.h>
#include <time.h>

/* These and the layout below are repeated in pacing.py. */
enum { DISK_READ, DISK_WRITE, TO_GPU, FROM_GPU, PREFILL, DECODE, KINDS };
enum { BINS = 1 << 15, BIN_NS = 500000000, SECOND_NS = 1000000000 };

struct ledger {
    double rate[KINDS];
    _Atomic int64_t free_at_ns[KINDS];
    _Atomic int64_t busy_ns[KINDS][BINS]; /* a ring, indexed by the monotonic clock */
};

/* Reads and writes share the drive, and prefill and decode the GPU. The link is full duplex. */
static const int QUEUE[KINDS] = {DISK_READ, DISK_READ, TO_GPU, FROM_GPU, PREFILL, PREFILL};

static struct ledger *preloaded;

__attribute__((constructor)) static void attach(void) {
    const char *path = getenv("SCALE_MODEL_LEDGER");
    if (!path) return;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    preloaded = mmap(0, sizeof *preloaded, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (preloaded == MAP_FAILED) abort();
}

/* Queues an amount of work, and returns when it will end. */
int64_t reserve(struct ledger *ledger, int kind, double amount, int64_t earliest_ns) {
    _Atomic int64_t *queue = &ledger->free_at_ns[QUEUE[kind]];
    int64_t length = amount / ledger->rate[kind] * SECOND_NS, free_at = *queue, start;
    do start = free_at > earliest_ns ? free_at : earliest_ns;
    while (!atomic_compare_exchange_weak(queue, &free_at, start + length));

    int64_t end = start + length;
    while (start < end) {
        int64_t bin = start / BIN_NS, stop = (bin + 1) * BIN_NS < end ? (bin + 1) * BIN_NS : end;
        ledger->busy_ns[kind][bin % BINS] += stop - start;
        start = stop;
    }
    return end;
}

void copy_batch(char **sources, char **targets, int64_t *sizes, int64_t count) {
    for (int64_t i = 0; i < count; i++) memcpy(targets[i], sources[i], sizes[i]);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

static ssize_t paced(int kind, int fd, int64_t began_ns, ssize_t moved) {
    int flags = preloaded && moved >= 4096 ? fcntl(fd, F_GETFL) : -1;
    if (flags != -1 && flags & O_DIRECT) {
        int64_t end_ns = reserve(preloaded, kind, moved, began_ns);
        struct timespec end = {end_ns / SECOND_NS, end_ns % SECOND_NS};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, 0) == EINTR) {}
    }
    return moved;
}

/* Each call takes a descriptor and at most four more words. The label avoids libc's prototype. */
#define PACE(name, kind)                                            \
    ssize_t paced_##name(int, long, long, long, long) asm(#name);   \
    ssize_t paced_##name(int fd, long a, long b, long c, long d) {  \
        static ssize_t (*real)(int, long, long, long, long);        \
        if (!real) real = dlsym(RTLD_NEXT, #name);                  \
        int64_t began_ns = now_ns();                                \
        return paced(kind, fd, began_ns, real(fd, a, b, c, d));     \
    }
#define BOTH(prefix, suffix) \
    PACE(prefix##read##suffix, DISK_READ) PACE(prefix##write##suffix, DISK_WRITE)
BOTH(, ) BOTH(, v) BOTH(p, ) BOTH(p, 64) BOTH(p, v) BOTH(p, v64) BOTH(p, v2) BOTH(p, v64v2)
