/* `programs [--by WAY] NAME...` runs those programs on the stand-in driver, and `--list` names them.
 * The first wrong word, error or violation ends it with status 1.
 *
 * WAY is how it finds the driver's functions: `name` (dlsym, the default), `lookup`
 * (cuGetProcAddress_v2), `old-lookup` (its first version), `name-per-thread` or `lookup-per-thread`.
 * The variable DRIVER gives a path to load the driver from. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"
#include "standin.h"

extern const um_standin_symbol kernels[];

struct driver cu;
u64 context, module;

static struct {
    const char *name;
    void (*run)(void);
} programs[64];
static size_t program_count;
static const char *running = "start";
static void *library;

enum { BALLAST = 24, BALLAST_SEED = 1000 };
static u64 ballast[BALLAST];
static word ballast_touches[BALLAST];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static u64 left_over[1024];
static size_t left_over_count;

void enlist(const char *name, void (*program)(void)) {
    programs[program_count].name = name;
    programs[program_count++].run = program;
}

void fail(const char *file, int line, const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("%s: FAILED: %s:%d: ", running, file, line);
    vprintf(format, values);
    puts("");
    exit(1);
}

static void *exported(const char *name) {
    void *function = dlsym(library, name);
    if (!function) fail(__FILE__, __LINE__, "the driver does not export %s", name);
    return function;
}
#define STAND_IN(name) ((__typeof__(&name))exported(#name))

static void *find(const char *way, const char *name, const char *version, const char *per_thread) {
    u64 flags = strstr(way, "per-thread") ? 2 : 0;
    if (!strstr(way, "lookup")) {
        char whole[100];
        snprintf(whole, sizeof whole, "%s%s%s", name, version, flags ? per_thread : "");
        return exported(whole);
    }
    int (*lookup)(const char *, void **, int, u64, unsigned *) =
        exported(strstr(way, "old") ? "cuGetProcAddress" : "cuGetProcAddress_v2");
    void *function;
    /* As the runtime does, it first asks for the function itself. */
    OK(lookup("cuGetProcAddress", &function, strstr(way, "old") ? 11030 : 12000, flags, NULL));
    lookup = function;
    OK(lookup(name, &function, 13000, flags, NULL));
    if (!function) fail(__FILE__, __LINE__, "the driver has no %s", name);
    return function;
}

const word *fetch(u64 address, size_t count) {
    static _Thread_local word *words;
    words = realloc(words, count * sizeof(word));
    OK(cu.cuCtxSynchronize(0));
    OK(cu.cuMemcpy((u64)words, address, count * sizeof(word)));
    return words;
}

u64 kernel(const char *name) {
    u64 function;
    OK(cu.cuModuleGetFunction(&function, module, name));
    return function;
}

void launch(u64 function, u64 stream, u64 arguments[4]) {
    void *params[] = {arguments, arguments + 1, arguments + 2, arguments + 3};
    OK(cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, params, NULL));
}

u64 buffer_of(word seed, size_t count) {
    u64 address;
    OK(cu.cuMemAlloc(&address, count * sizeof(word)));
    LAUNCH("fill", 0, address, count, seed);
    OK(cu.cuStreamSynchronize(0));
    pthread_mutex_lock(&lock);
    left_over[left_over_count++] = address;
    pthread_mutex_unlock(&lock);
    return address;
}

u64 buffer(word seed) { return buffer_of(seed, WORDS); }

void buffers(u64 *all, word count) {
    for (word n = 0; n < count; n++) all[n] = buffer(n);
}

static u64 with_noise(word *words, word seed) {
    for (size_t i = 0; i < WORDS; i++) words[i] = noise(seed, i);
    return (u64)words;
}

u64 pinned(word seed) {
    u64 address;
    OK(cu.cuMemHostAlloc(&address, BYTES, 2));
    return with_noise((word *)address, seed);
}

u64 pageable(word seed) { return with_noise(malloc(BYTES), seed); }

u64 new_stream(void) {
    u64 stream;
    OK(cu.cuStreamCreate(&stream, 1));
    return stream;
}

void order(u64 earlier, u64 later) {
    u64 event;
    OK(cu.cuEventCreate(&event, 2));
    OK(cu.cuEventRecord(event, earlier));
    OK(cu.cuStreamWaitEvent(later, event, 0));
    OK(cu.cuEventDestroy(event));
}

/* The groups grow until they fill the device, since a good policy would sit out a plain sweep. */
void churn(void) {
    static const size_t counts[] = {8, 12, 15, 16};
    size_t next = 0;
    OK(cu.cuCtxSynchronize(0));
    for (size_t turn = 0; turn < sizeof counts / sizeof *counts; turn++) {
        group named = {0};
        for (size_t n = 0; n < counts[turn]; n++, next = (next + 1) % BALLAST) {
            named.members[n] = ballast[next];
            ballast_touches[next]++;
        }
        OK(cu.cuLaunchKernel(kernel("add_to_group"), 1, 1, 1, 1, 1, 1, 0, 0, (void *[]){&named}, NULL));
    }
    OK(cu.cuCtxSynchronize(0));
}

static const char *take_violations(void) {
    static char lines[2000];
    OK(STAND_IN(um_standin_problems)(0, lines, sizeof lines));
    return lines;
}

void forgive(void) { take_violations(); }

static void make_ballast(void) {
    for (word n = 0; n < BALLAST; n++) ballast[n] = buffer(BALLAST_SEED + n), ballast_touches[n] = 0;
}

void start_again(void) {
    left_over_count = 0;
    OK(cu.cuModuleLoadData(&module, ""));
    make_ballast();
}

static void run(const char *name) {
    size_t at = 0;
    running = name;
    while (at < program_count && strcmp(programs[at].name, name)) at++;
    REQUIRE(at < program_count);
    make_ballast();
    programs[at].run();
    /* A write through a stale address would most likely land here. */
    for (word n = 0; n < BALLAST; n++) EXPECT(ballast[n], WORDS, noise(BALLAST_SEED + n, i) + ballast_touches[n]);
    while (left_over_count) OK(cu.cuMemFree(left_over[--left_over_count]));
    const char *violations = take_violations();
    if (*violations) fail(__FILE__, __LINE__, "%s", violations);
    printf("%s: ok\n", name);
    fflush(stdout);
}

int main(int count, char **arguments) {
    if (count < 2 || !strcmp(arguments[1], "--list")) {
        for (size_t at = 0; at < program_count; at++) puts(programs[at].name);
        return count < 2 ? 2 : 0;
    }
    int has_way = count > 2 && !strcmp(arguments[1], "--by");
    const char *way = has_way ? arguments[2] : "name";
    library = dlopen(getenv("DRIVER") ? getenv("DRIVER") : "libcuda.so.1", RTLD_NOW);
    if (!library) fail(__FILE__, __LINE__, "%s", dlerror());
#define FIND(name, version, per_thread, ...) cu.name = find(way, #name, version, per_thread);
    CALLS(FIND)
    OK(STAND_IN(um_standin_add)(kernels));
    OK(cu.cuInit(0));
    OK(cu.cuDevicePrimaryCtxRetain(&context, 0));
    OK(cu.cuCtxSetCurrent(context));
    OK(cu.cuModuleLoadData(&module, ""));
    for (int n = has_way ? 3 : 1; n < count; n++) run(arguments[n]);
    return 0;
}
