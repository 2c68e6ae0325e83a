// An NVTX tool, as NVTX_INJECTION64_PATH loads one. It prints "open NAME" and "close NAME" for each
// range, and "stray" for an end that matches no range. Its range ids need all 64 bits, as is its right.

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { CALLBACKS = 1, CORE = 1, START_A = 5, END = 7, PUSH_A = 9, POP = 11, DEPTH = 16 };
#define FIRST_ID ((uint64_t)1 << 40)

static _Thread_local char names[DEPTH][64];
static _Thread_local int depth;

static int push(const char *name) {
    printf("open %s\n", name);
    snprintf(names[depth % DEPTH], sizeof *names, "%s", name);
    return depth++;
}

static int pop(void) {
    if (depth == 0) return puts("stray"), -1;
    printf("close %s\n", names[--depth % DEPTH]);
    return depth;
}

static uint64_t start(const char *name) { return FIRST_ID + push(name); }

static void end(uint64_t id) { id == FIRST_ID + depth - 1 ? pop() : puts("stray"); }

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    const struct {
        size_t size;
        int (*functions)(int module, void ****table, unsigned *count);
    } *callbacks = export_table(CALLBACKS);
    void ***table;
    unsigned count;
    if (!callbacks->functions(CORE, &table, &count) || count <= POP) return 0;
    *table[START_A] = (void *)start;
    *table[END] = (void *)end;
    *table[PUSH_A] = (void *)push;
    *table[POP] = (void *)pop;
    return 1;
}
