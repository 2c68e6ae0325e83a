// `programs NAME...` runs those programs and prints a line for each; `programs --list` names them.
// The exit status is 1 if one failed, or else 3 if the driver refused one as unsupported.
#include <cstdio>

#include "harness.cuh"

namespace {

constexpr Word BALLAST = 24, BALLAST_SEED = 1000;
struct Group {
  Word *members[16];
  Word count;
};

__global__ void touch_ballast(Group group) {
  for (Word n = 0; n < group.count; n++) FOR_EACH(i, WORDS) group.members[n][i]++;
}

struct Ballast {
  std::vector<Buffer> all = buffers(BALLAST, BALLAST_SEED);
  Word touches[BALLAST] = {};
} *ballast;

// A write through a stale address would most likely land here.
void check_ballast() {
  for (Word n = 0; n < BALLAST; n++) {
    EXPECT(read(ballast->all[n]), noise(BALLAST_SEED + n, i) + ballast->touches[n]);
  }
}

}  // namespace

std::map<std::string, void (*)()> &programs() {
  static std::map<std::string, void (*)()> all;
  return all;
}

// The groups grow until they fill the device, since a good policy would sit out a plain sweep.
void churn() {
  OK(cudaDeviceSynchronize());
  Word next = 0;
  for (Word count : {1, 4, 8, 12, 12, 14, 15, 16}) {
    Group group{{}, count};
    for (Word n = 0; n < count; n++, next = (next + 1) % BALLAST) {
      group.members[n] = ballast->all[next];
      ballast->touches[next]++;
    }
    launch(touch_ballast, 0, group);
  }
  OK(cudaDeviceSynchronize());
}

void replace_ballast() {
  for (auto &buffer : ballast->all) buffer.handle = nullptr;
  *ballast = Ballast();
}

int main(int count, char **arguments) {
  std::vector<std::string> names(arguments + 1, arguments + count);
  if (names.empty() || names[0] == "--list") {
    for (auto &program : programs()) std::puts(program.first.c_str());
    return names.empty() ? 2 : 0;
  }
  if (names[0] == "--shared") return add_one_to_shared(names.at(1)), 0;

  bool failed = false, refused = false;
  for (auto &name : names) {
    try {
      REQUIRE(programs().count(name));
      Ballast own;
      ballast = &own;
      programs()[name]();
      check_ballast();
      std::printf("%s: ok\n", name.c_str());
    } catch (const Refused &error) {
      refused = true;
      std::printf("%s: refused: %s\n", name.c_str(), error.what());
    } catch (const std::exception &error) {
      failed = true;
      std::printf("%s: FAILED: %s\n", name.c_str(), error.what());
    }
    std::fflush(stdout);
    cudaGetLastError();
  }
  return failed ? 1 : refused ? 3 : 0;
}
