/* A program of the driver API that uses about twice its budget at random, and checks every word that
 * comes back against a shadow copy. The first wrong word, error or violation ends it with status 1.
 * docs/testing.md has its flags. */
#include <getopt.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "torture.h"

enum { MOST_THREADS = 8 };

struct options options = {.seed = 1, .operations = 2000, .threads = 1};

void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("FAILED with --seed %lu: ", options.seed);
    vprintf(format, values);
    puts("");
    fflush(stdout);
    _exit(1);
}

static void read_flags(int count, char **arguments) {
    static const struct option flags[] = {
        {"budget-kib", 1, 0, 'b'}, {"seed", 1, 0, 'x'}, {"operations", 1, 0, 'o'}, {"seconds", 1, 0, 's'},
        {"threads", 1, 0, 't'},    {"ptx", 1, 0, 'p'},  {"retry", 0, 0, 'r'},      {0},
    };
    for (int flag; (flag = getopt_long(count, arguments, "", flags, NULL)) != -1;) {
        u64 number = optarg ? strtoull(optarg, NULL, 10) : 0;
        switch (flag) {
        case 'b': options.unit = number * 1024 / 64 / sizeof(u64); break;
        case 'x': options.seed = number; break;
        case 'o': options.operations = number; break;
        case 's': options.seconds = number, options.operations = UINT64_MAX; break;
        case 't': options.threads = number; break;
        case 'p': options.ptx = optarg; break;
        case 'r': options.retry = 1; break;
        default: exit(2);
        }
    }
    if (options.unit < 512 || options.threads - 1 >= MOST_THREADS)
        fail("give --budget-kib of 256 or more, and up to %d --threads", MOST_THREADS);
}

static void *run_thread(void *seed) {
    start_thread();
    return (void *)work((u64)seed);
}

int main(int count, char **arguments) {
    read_flags(count, arguments);
    start_driver();
    pthread_t threads[MOST_THREADS];
    for (u64 n = 0; n < options.threads; n++)
        OK(pthread_create(&threads[n], NULL, run_thread, (void *)(options.seed * MOST_THREADS + n)));
    u64 done = 0;
    for (u64 n = 0; n < options.threads; n++) {
        void *operations;
        OK(pthread_join(threads[n], &operations));
        done += (u64)operations;
    }
    check_driver();
    printf("%lu operations: ok\n", done);
    return 0;
}
