/* An LD_PRELOAD library that shifts the clocks by the two 64-bit numbers of seconds in $CLOCK_OFFSETS_FILE.
 * The first is time spent suspended, which advances the wall clock and the boot clock but not the monotonic
 * clock. The second is time spent awake, which advances all three. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int (*real_clock_gettime)(clockid_t, struct timespec *);
static const volatile struct { int64_t suspended_seconds, awake_seconds; } *offsets;

__attribute__((constructor)) static void map_offsets(void) {
    real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    const char *path = getenv("CLOCK_OFFSETS_FILE");
    int descriptor = path ? open(path, O_RDONLY) : -1;
    if (descriptor < 0) return;
    offsets = mmap(NULL, sizeof *offsets, PROT_READ, MAP_SHARED, descriptor, 0);
    close(descriptor);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!real_clock_gettime) map_offsets();
    int result = real_clock_gettime(clock, now);
    if (result || !offsets) return result;
    if (clock == CLOCK_REALTIME || clock == CLOCK_BOOTTIME)
        now->tv_sec += offsets->suspended_seconds + offsets->awake_seconds;
    if (clock == CLOCK_MONOTONIC) now->tv_sec += offsets->awake_seconds;
    return 0;
}
