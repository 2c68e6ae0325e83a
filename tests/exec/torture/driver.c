/* Loading the driver, which is a real one or the stand-in, and the kernels. Those are the ones of
 * tests/conformance/harness/kernels.cu. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "standin.h"
#include "torture.h"

struct driver cu;
static void *library;
static u64 context, functions[3];

#define STAND_IN(name) ((__typeof__(&name))dlsym(library, #name))

u64 checksum(const u64 *words, size_t count) {
    u64 sum = 0;
    for (size_t i = 0; i < count; i++) sum += words[i] * (2 * i + 1);
    return sum;
}

typedef const um_standin_launch *call;

static u64 argument(call at, int index) { return *(u64 *)at->params[index]; }

static u64 *source(call at, size_t bytes) {
    u64 *words = malloc(bytes);
    at->read(at, argument(at, 1), words, bytes);
    return words;
}

static void run_add(call at) {
    u64 count = argument(at, 2), amount = argument(at, 3), *words = source(at, 8 * count);
    for (size_t i = 0; i < count; i++) words[i] += amount;
    at->write(at, argument(at, 0), words, 8 * count);
    free(words);
}

static void run_checksum(call at) {
    u64 count = argument(at, 2), *words = source(at, 8 * count), sum = checksum(words, count);
    at->write(at, argument(at, 0), &sum, 8);
    free(words);
}

/* The stand-in defers all work anyway. */
static void run_delay(call at) { (void)at; }

static void run_read(call at) {
    u64 *bytes = source(at, argument(at, 2));
    at->write(at, argument(at, 0), bytes, argument(at, 2));
    free(bytes);
}

static const um_standin_symbol kernels[] = {
    [ADD] = {"test_add", run_add, {8, 8, 8, 8}},
    [CHECKSUM] = {"test_checksum", run_checksum, {8, 8, 8, 8}},
    [DELAY] = {"test_delay", run_delay, {8, 8, 8, 8}},
    /* The kernel by which `um exec` makes small copies to the host. */
    {"um_read", run_read, {8, 8, 8}},
    {0},
};

static char *text_of(const char *path) {
    FILE *file = path ? fopen(path, "r") : NULL;
    char *text = NULL;
    size_t room = 0;
    if (!file || getdelim(&text, &room, 0, file) < 0) fail("a real card needs the file of --ptx");
    fclose(file);
    return text;
}

void start_driver(void) {
    library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) fail("%s", dlerror());
#define FIND(name, version, ...) cu.name = dlsym(library, #name version);
    CALLS(FIND)
    if (STAND_IN(um_standin_add)) OK(STAND_IN(um_standin_add)(kernels));
    const char *code_text = STAND_IN(um_standin_add) ? "" : text_of(options.ptx);
    u64 module;
    OK(cu.cuInit(0));
    OK(cu.cuDevicePrimaryCtxRetain(&context, 0));
    start_thread();
    OK(cu.cuModuleLoadData(&module, code_text));
    for (int n = ADD; n <= DELAY; n++) OK(cu.cuModuleGetFunction(&functions[n], module, kernels[n].name));
}

void start_thread(void) { OK(cu.cuCtxSetCurrent(context)); }

void launch(enum kernel kernel, u64 stream, u64 to, u64 from, u64 count, u64 amount) {
    unsigned blocks = kernel == ADD ? 64 : 1, threads = kernel == DELAY ? 1 : 1024;
    void *params[] = {&to, &from, &count, &amount};
    OK(cu.cuLaunchKernel(functions[kernel], blocks, 1, 1, threads, 1, 1, 0, stream, params, NULL));
}

void check_driver(void) {
    char lines[2000] = "";
    if (STAND_IN(um_standin_problems)) OK(STAND_IN(um_standin_problems)(0, lines, sizeof lines));
    if (*lines) fail("%s", lines);
}
