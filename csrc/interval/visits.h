// Where a run's episodes used each row, as the interval for fresh rows needs it.
//
// A unit is a row, or a group where there are groups. A stratum is one class of one bank, and a
// cell is the rows of one unit in one stratum. Only the cells that some episode visits are kept, so
// nothing here grows with the bank. fastproto/results/interval.py explains the estimator.
#pragma once

#include <array>
#include <cstdint>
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
  int32_t asked;  // visits as a query
  float weight;   // the sum of their episodes' weights
};

// Numbers cells in order of their first visit, by open addressing.
class CellTable {
 public:
  explicit CellTable(int64_t most);

  int32_t find_or_add(int64_t unit, int32_t stratum) {
    uint64_t at = (unit + (uint64_t(stratum) << 40)) * 0x9E3779B97F4A7C15 >> shift_;
    for (; places_[at] >= 0; at = (at + 1) & (places_.size() - 1)) {
      const Cell& cell = cells[places_[at]];
      if (cell.unit == unit && cell.stratum == stratum) return places_[at];
    }
    cells.push_back({unit, stratum, 0, 0});
    return places_[at] = cells.size() - 1;
  }

  std::vector<Cell> cells;

 private:
  int shift_ = 63;
  std::vector<int32_t> places_;
};

class Visits {
 public:
  struct Episode {
    int64_t first_way, last_way;
    int half;      // 0 for an even episode, 1 for an odd one
    float weight;  // of each of its queries: `reference` over their number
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

  // `shots` ascends. The episodes will have at most so many cells and slots.
  Visits(Side support_side, Side query_side, std::vector<int64_t> shots, int64_t most_cells,
         int64_t support_slots, int64_t query_slots);

  void add(const Chunk& chunk);

  // Sets hits [queries.size(), shots] to 1 where predictions [count, slots, shots] are right.
  // `first` counts episodes in the order of `add`.
  template <class Prediction>
  void mark_hits(int64_t first, int64_t count, int64_t slots, const Prediction* predictions,
                 uint8_t* hits) const {
    const int64_t width = shots.size();
    for (int64_t i = 0; i < count; ++i, predictions += slots * width) {
      const Episode& episode = episodes[first + i];
      for (int64_t at = episode.first_way; at < episode.last_way; ++at) {
        const Way& way = ways[at];
        const Prediction* __restrict from = predictions + way.slot * width,
                                     truth = at - episode.first_way;
        uint8_t* __restrict to = hits + way.first_query * width;
        const int64_t length = (way.last_query - way.first_query) * width;
        for (int64_t j = 0; j < length; ++j) to[j] = from[j] == truth;
      }
    }
  }

  const Side support_side, query_side;
  const std::vector<int64_t> shots;
  std::array<CellTable, 2> halves;
  std::vector<Episode> episodes;
  std::vector<Way> ways;
  std::vector<Support> supports;
  std::vector<int32_t> queries;  // their cells, with -1 for an empty slot ahead of a full one
  // The queries of the first episode. Where all have as many, weights are 1 and their sums exact.
  int64_t reference = 0;

 private:
  void add_supports(const int64_t* rows, int64_t slots, int32_t stratum, CellTable& table);
  void add_queries(const int64_t* rows, int64_t slots, int32_t stratum, float weight,
                   CellTable& table);
};

struct EffectsJob {
  const uint8_t* hits;  // from mark_hits, and then three more bytes
  int64_t classes, strata, units;
  const int64_t* class_rows;             // [classes], that supports are drawn from
  const int64_t* stratum_cells;          // [strata], visited or not
  std::array<const int64_t*, 2> places;  // each half's cells among the `units`, or -1
  float* effects;  // out, zeroed [as a query | as a support | in pairs, halves, shots, units]
};

void sum_effects(const Visits& visits, const EffectsJob& job, int threads);

}  // namespace fastproto
