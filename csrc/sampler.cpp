#include "sampler.h"

#include <numeric>

#include "threads.h"

namespace fastproto {
namespace {

// Output number `counter` of the SplitMix64 generator that starts at `key`.
uint64_t random_word(uint64_t key, uint64_t counter) {
  uint64_t word = key + (counter + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
  return word ^ (word >> 31);
}

// Partial Fisher-Yates shuffles. Each one puts the deck back in order, so it costs O(count).
class Deck {
 public:
  explicit Deck(int64_t largest) : cards_(largest) { std::iota(cards_.begin(), cards_.end(), 0); }

  void draw(uint64_t key, int64_t size, std::vector<uint32_t>& drawn) {
    const int64_t count = drawn.size();
    for (int64_t slot = 0; slot < count; ++slot) {
      const uint64_t pick = slot + ((random_word(key, slot) >> 32) * (size - slot) >> 32);
      drawn[slot] = cards_[pick];
      cards_[pick] = cards_[slot];
    }
    // A place past `count` was disturbed only if its own card was drawn.
    for (int64_t slot = 0; slot < count; ++slot) {
      cards_[slot] = slot;
      cards_[drawn[slot]] = drawn[slot];
    }
  }

 private:
  std::vector<uint32_t> cards_;
};

}  // namespace

void sample_episodes(const SampleJob& job, int threads) {
  const int64_t largest = *std::max_element(job.sizes, job.sizes + job.classes);
  share_work(job.episodes, threads, [&](WorkQueue& queue) {
    Deck deck(std::max(largest, job.classes));
    std::vector<uint32_t> classes(job.ways), picks(job.queries + job.shots);
    for (int64_t episode, end; queue.take(episode, end);) {
      int64_t* support = job.support + episode * job.ways * job.shots;
      int64_t* query = job.query + episode * job.ways * job.queries;
      for (; episode < end; ++episode) {
        const uint64_t key = random_word(job.key, job.first_episode + episode);
        deck.draw(random_word(key, 0), job.classes, classes);
        for (int64_t way = 0; way < job.ways; ++way) {
          deck.draw(random_word(key, way + 1), job.sizes[classes[way]], picks);
          const int64_t start = job.starts[classes[way]];
          auto row = [&](uint32_t pick) {
            return job.members ? job.members[start + pick] : start + pick;
          };
          query = std::transform(picks.begin(), picks.begin() + job.queries, query, row);
          support = std::transform(picks.begin() + job.queries, picks.end(), support, row);
        }
      }
    }
  });
}

}  // namespace fastproto
