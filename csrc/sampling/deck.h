// Counter-based random numbers, and shuffles that cost only as much as the cards that they deal.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace fastproto {

// Output number `counter` of the SplitMix64 generator that starts at `key`.
inline uint64_t random_word(uint64_t key, uint64_t counter) {
  uint64_t word = key + (counter + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
  return word ^ (word >> 31);
}

// Partial Fisher-Yates shuffles of up to `largest` cards.
class Deck {
 public:
  explicit Deck(int64_t largest) : cards_(largest), drawn_(largest) {
    std::iota(cards_.begin(), cards_.end(), 0);
  }

  // Hands the cards 0..size - 1 to `take`, shuffled, for as long as `wants` more.
  template <class Wants, class Take>
  void deal(uint64_t key, int64_t size, Wants wants, Take take) {
    uint32_t *cards = cards_.data(), *drawn = drawn_.data();
    int64_t count = 0;
    for (; count < size && wants(count); ++count) {
      const uint64_t pick = count + ((random_word(key, count) >> 32) * (size - count) >> 32);
      drawn[count] = cards[pick];
      cards[pick] = cards[count];
      take(drawn[count]);
    }
    // Put the deck back in order. A place past `count` was disturbed only if its card was drawn.
    for (int64_t slot = 0; slot < count; ++slot) {
      cards[slot] = slot;
      cards[drawn[slot]] = drawn[slot];
    }
  }

  // Writes the first `count` cards, as `name` calls them.
  template <class Name>
  void draw(uint64_t key, int64_t size, int64_t count, int64_t* to, Name name) {
    deal(
        key, size, [&](int64_t dealt) { return dealt < count; },
        [&](int64_t card) { *to++ = name(card); });
  }

 private:
  std::vector<uint32_t> cards_, drawn_;
};

}  // namespace fastproto
