// Counter-based episode sampling. fastproto/kernels/reference.py is the specification.
#pragma once

#include <cstdint>

namespace fastproto {

struct SampleJob {
  const int64_t* members;  // row numbers, class after class; null stands for 0, 1, 2, ...
  const int64_t* starts;   // [classes] where each class begins in `members`
  const int64_t* sizes;    // [classes]
  int64_t classes;
  uint64_t key;
  int64_t first_episode, episodes, ways, shots, queries;
  int64_t* support;  // out [episodes, ways, shots]
  int64_t* query;    // out [episodes, ways, queries]
};

void sample_episodes(const SampleJob& job, int threads);

}  // namespace fastproto
