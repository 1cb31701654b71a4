#include "visits.h"

#include <algorithm>

#include "../common/threads.h"

namespace fastproto {
namespace {

template <class T>
void make_room(std::vector<T>& list, size_t more) {
  if (list.size() + more > list.capacity()) list.reserve(2 * list.size() + more);
}

}  // namespace

CellTable::CellTable(int64_t most, int64_t rows) : is_by_row_(0 < rows && rows <= 4 * most) {
  while (int64_t{1} << (64 - shift_) < 2 * most) --shift_;
  places_.assign(is_by_row_ ? rows : int64_t{1} << (64 - shift_), -1);
}

// Open addressing from a multiplicative hash. The table is never more than half full.
int32_t& CellTable::probe(int64_t unit, int32_t stratum) {
  uint64_t at = (unit + (uint64_t(stratum) << 40)) * 0x9E3779B97F4A7C15 >> shift_;
  for (; places_[at] >= 0; at = (at + 1) & (places_.size() - 1)) {
    const Cell& cell = cells[places_[at]];
    if (cell.unit == unit && cell.stratum == stratum) break;
  }
  return places_[at];
}

Visits::Visits(Side support_side, Side query_side, std::vector<int64_t> shots, int64_t most_cells,
               int64_t rows)
    : shots(std::move(shots)),
      halves{Parity{{most_cells, rows}}, Parity{{most_cells, rows}}},
      support_side_(support_side),
      query_side_(query_side) {}

void Visits::add(const Chunk& chunk, int threads) {
  std::array<size_t, 2> counts = {};
  for (int64_t i = 0; i < chunk.episodes; ++i) {
    const int half = chunk.numbers[i] & 1;
    order_.emplace_back(half, halves[half].episodes.size() + counts[half]++);
  }
  share_work(2, threads, [&](WorkQueue& queue) {
    for (int64_t half, end; queue.take(half, end);) {
      Parity& own = halves[half];
      make_room(own.ways, counts[half] * chunk.ways);
      make_room(own.supports, counts[half] * chunk.ways * chunk.supports);
      make_room(own.queries, counts[half] * chunk.ways * chunk.queries);
      for (int64_t i = 0; i < chunk.episodes; ++i) {
        if ((chunk.numbers[i] & 1) == half) add_episode(chunk, i, own);
      }
    }
  });
}

void Visits::add_episode(const Chunk& chunk, int64_t episode, Parity& half) const {
  const int64_t slots = chunk.ways * chunk.queries, first_way = half.ways.size();
  const int64_t* query = chunk.query + episode * slots;
  const int32_t* truth = chunk.truth ? chunk.truth + episode * slots : nullptr;
  int64_t asked = 0;
  for (int64_t way = 0, begin = 0, end; way < chunk.ways; ++way, begin = end) {
    const int32_t number = chunk.classes[episode * chunk.ways + way];
    const int64_t first_query = half.queries.size(), first_support = half.supports.size();

    const int64_t* support = chunk.support + (episode * chunk.ways + way) * chunk.supports;
    const int32_t stratum = support_side_.first_stratum + number;
    for (int32_t shot = 0, slot = 0; shot < int32_t(shots.size()); ++shot) {
      for (const int64_t last = std::min(chunk.supports, shots[shot]); slot < last; ++slot) {
        if (support[slot] < 0) continue;
        const int32_t cell = half.table.find_or_add(support_side_.unit(support[slot]), stratum);
        half.supports.emplace_back() = {cell, shot};
      }
    }

    end = truth ? std::upper_bound(truth, truth + slots, way) - truth : begin + chunk.queries;
    int64_t last = end;
    while (last > begin && query[last - 1] < 0) --last;
    half.queries.resize(first_query + last - begin, -1);
    int32_t* cells = half.queries.data() + first_query;
    const int32_t pool_stratum = query_side_.first_stratum + number;
    for (int64_t slot = begin; slot < last; ++slot) {
      if (query[slot] < 0) continue;
      cells[slot - begin] = half.table.find_or_add(query_side_.unit(query[slot]), pool_stratum);
      ++asked;
    }
    half.ways.push_back({number, begin, first_query, int64_t(half.queries.size()), first_support,
                         int64_t(half.supports.size())});
  }
  half.episodes.push_back({first_way, first_way + chunk.ways, asked});
}

}  // namespace fastproto
