// Thrust's algorithms, which allocate scratch space and wrap pointers in iterators.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#include <algorithm>
#include <numeric>

#include "harness.cuh"

PROGRAM(thrust_algorithms) {
  std::vector<Word> right = host_noise(1);
  thrust::device_vector<Word> keys(right.begin(), right.end()), sums(WORDS);
  churn();
  thrust::sort(keys.begin(), keys.end());
  churn();
  thrust::inclusive_scan(keys.begin(), keys.end(), sums.begin());
  churn();
  Word total = thrust::reduce(sums.begin(), sums.end());

  std::sort(right.begin(), right.end());
  std::partial_sum(right.begin(), right.end(), right.begin());
  EXPECT(read(sums.data().get()), right[i]);
  REQUIRE(total == std::accumulate(right.begin(), right.end(), Word(0)));
}
