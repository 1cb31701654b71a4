// Where a run's episodes used each row, as the interval for fresh rows needs it.
//
// A unit is a row, or a group where there are groups. A stratum is one class of one bank, and a
// cell is the rows of one unit in one stratum. Only the cells that some episode visits are kept, so
// nothing here grows with the bank. fastproto/results/interval.py explains the estimator.
#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace fastproto {

// The rows that may be supports, or those that may be queries.
struct Side {
  const int64_t* groups;  // each row's unit; if null, that is first_unit + row
  int64_t first_unit, first_stratum;

  int64_t unit(int64_t row) const { return groups ? groups[row] : first_unit + row; }
};

struct Chunk {
  int64_t episodes, ways, supports, queries;
  const int64_t* numbers;  // [episodes]
  const int64_t* classes;  // [episodes, ways]
  const int64_t* support;  // [episodes, ways, supports], with -1 in an empty slot
  const int64_t* query;    // [episodes, ways, queries], likewise
  const int32_t* truth;    // each query slot's way, ascending; if null, the way that it is under
};

struct Cell {
  int64_t unit;
  int32_t stratum;
};

// Numbers cells in order of their first visit.
class CellTable {
 public:
  // At most `most` cells will come. `rows` bounds the units if they are rows, and is otherwise 0.
  CellTable(int64_t most, int64_t rows);

  int32_t find_or_add(int64_t unit, int32_t stratum) {
    int32_t& place = is_by_row_ ? places_[unit] : probe(unit, stratum);
    if (place < 0) place = cells.size(), cells.push_back({unit, stratum});
    return place;
  }

  std::vector<Cell> cells;

 private:
  int32_t& probe(int64_t unit, int32_t stratum);

  const bool is_by_row_;  // whether a place for every row is no larger than a hash table
  int shift_ = 63;
  std::vector<int32_t> places_;
};

// The even or the odd episodes. Each list goes episode by episode, and then way by way.
struct Parity {
  struct Episode {
    int64_t first_way, last_way, queries;
  };
  struct Way {
    int32_t number;  // of its class
    int64_t slot;    // of its first query, among the episode's
    int64_t first_query, last_query, first_support, last_support;
  };
  struct Support {
    int32_t cell;
    int32_t first_shot;  // the first place in `shots` that uses it
  };

  CellTable table;
  std::vector<Episode> episodes = {};
  std::vector<Way> ways = {};
  std::vector<Support> supports = {};
  std::vector<int32_t> queries = {};  // their cells, with -1 for an empty slot ahead of a full one
};

class Visits {
 public:
  // `shots` ascends. `most_cells` and `rows` are for the CellTables.
  Visits(Side support_side, Side query_side, std::vector<int64_t> shots, int64_t most_cells,
         int64_t rows);

  void add(const Chunk& chunk, int threads);

  // Hits are bytes [queries, shots], the even half's and then the odd one's.
  int64_t first_hit(int half) const { return half * halves[0].queries.size() * shots.size(); }

  // Sets the hits to 1 where predictions [count, slots, shots] are right. `first` counts episodes
  // in the order of `add`.
  template <class Prediction>
  void mark_hits(int64_t first, int64_t count, int64_t slots, const Prediction* predictions,
                 uint8_t* hits) const {
    const int64_t width = shots.size();
    for (int64_t i = 0; i < count; ++i, predictions += slots * width) {
      const auto [half, place] = order_[first + i];
      const Parity::Episode& episode = halves[half].episodes[place];
      for (int64_t at = episode.first_way; at < episode.last_way; ++at) {
        const Parity::Way& way = halves[half].ways[at];
        const Prediction truth = at - episode.first_way;
        const Prediction* __restrict from = predictions + way.slot * width;
        uint8_t* __restrict to = hits + first_hit(half) + way.first_query * width;
        const int64_t length = (way.last_query - way.first_query) * width;
        for (int64_t j = 0; j < length; ++j) to[j] = from[j] == truth;
      }
    }
  }

  const std::vector<int64_t> shots;
  std::array<Parity, 2> halves;

 private:
  void add_episode(const Chunk& chunk, int64_t episode, Parity& half) const;

  const Side support_side_, query_side_;
  std::vector<std::pair<int, int64_t>> order_;  // each episode's half, and its place there
};

struct EffectsJob {
  const uint8_t* hits;  // from mark_hits, and then three more bytes
  // Null for an inductive method. Otherwise [shots]: a row's effect on other queries over that on
  // itself, to be assumed where it cannot be measured.
  const float* guesses;
  int64_t classes, strata, units;
  const int64_t *stratum_rows, *stratum_cells;  // [strata], visited or not
  std::array<const int64_t*, 2> places;         // each half's cells among the `units`, or -1
  float* effects;  // out, zeroed [as a query | as a support | in pairs, halves, shots, units]
};

void sum_effects(const Visits& visits, const EffectsJob& job, int threads);

}  // namespace fastproto
