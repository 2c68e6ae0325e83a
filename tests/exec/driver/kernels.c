/* The programs' kernels, as the stand-in driver runs them. */
#include "harness.h"
#include "standin.h"

typedef const um_standin_launch *call;

static u64 argument(call at, int index) { return *(u64 *)at->params[index]; }

static u64 load(call at, u64 address) {
    u64 value = 0;
    at->read(at, address, &value, sizeof value);
    return value;
}

static void add_words(call at, u64 to, u64 from, word more) {
    word words[WORDS];
    if (at->read(at, from, words, BYTES)) return;
    for (size_t i = 0; i < WORDS; i++) words[i] += more;
    at->write(at, to, words, BYTES);
}

/* to, count, seed */
static void fill(call at) {
    word words[WORDS];
    for (size_t done = 0, count = argument(at, 1); done < count; done += WORDS) {
        size_t piece = count - done < WORDS ? count - done : WORDS;
        word seed = argument(at, 2);
        for (size_t i = 0; i < piece; i++) words[i] = noise(seed, done + i);
        at->write(at, argument(at, 0) + done * sizeof(word), words, piece * sizeof(word));
    }
}

/* to, from, more */
static void add(call at) { add_words(at, argument(at, 0), argument(at, 1), argument(at, 2)); }

static void add_to_group(call at) {
    const u64 *members = ((group *)at->params[0])->members;
    for (size_t n = 0; n < 40 && members[n]; n++) add_words(at, members[n], members[n], 1);
}

static void follow(call at, u64 address) { add_words(at, load(at, address), load(at, address + 8), 1); }
static void follow_argument(call at) { follow(at, argument(at, 0)); }
static void follow_twice(call at) { follow(at, load(at, argument(at, 0))); }
static void follow_variable(call at) { follow(at, at->variable(at, "table_variable")); }

/* address, to, from */
static void write_table(call at) {
    at->write(at, argument(at, 0), &(table){argument(at, 1), argument(at, 2)}, sizeof(table));
}

/* a buffer, and a table or 0 */
static void follow_optional(call at) {
    if (!argument(at, 1)) return add_words(at, argument(at, 0), argument(at, 0), 0);
    add_words(at, load(at, argument(at, 1)), load(at, argument(at, 1) + sizeof(u64)), 1);
}

/* to, and `from` in disguise or 0 */
static void follow_disguised(call at) {
    add_words(at, argument(at, 0), argument(at, 1) ? argument(at, 1) ^ DISGUISE : argument(at, 0), 1);
}

/* to, and a texture, a tensor map, or the address of either */
static void read_texture(call at) { add_words(at, argument(at, 0), at->texture(at, argument(at, 1)), 0); }
static void read_listed_texture(call at) {
    add_words(at, argument(at, 0), at->texture(at, load(at, argument(at, 1))), 0);
}
static void read_map(call at) { add_words(at, argument(at, 0), argument(at, 1), 0); }
static void read_stored_map(call at) { add_words(at, argument(at, 0), load(at, argument(at, 1)), 0); }

/* Each route has a kernel of its own, since a pager may learn what a kernel does. */
const um_standin_symbol kernels[] = {
    {"fill", fill, {8, 8, 8}},
    {"add", add, {8, 8, 8}},
    {"add_to_group", add_to_group, {sizeof(group)}},
    {"follow_copied", follow_argument, {8}},
    {"follow_pinned", follow_argument, {8}},
    {"follow_registered", follow_argument, {8}},
    {"follow_written", follow_argument, {8}},
    {"follow_optional", follow_optional, {8, 8}},
    {"follow_nested", follow_twice, {8}},
    {"follow_variable", follow_variable, {0}},
    {"table_variable", NULL, {sizeof(table)}},
    {"write_table", write_table, {8, 8, 8}},
    {"follow_disguised", follow_disguised, {8, 8}},
    {"read_texture", read_texture, {8, 8}},
    {"read_listed_texture", read_listed_texture, {8, 8}},
    {"read_map", read_map, {8, sizeof(tensor_map)}},
    {"read_stored_map", read_stored_map, {8, 8}},
    {0},
};
