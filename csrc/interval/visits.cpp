#include "visits.h"

#include <algorithm>
#include <utility>

namespace fastproto {

CellTable::CellTable(int64_t most) {
  while (int64_t{1} << (64 - shift_) < 2 * most) --shift_;
  places_.assign(int64_t{1} << (64 - shift_), -1);
  cells.reserve(most);
}

Visits::Visits(Side support_side, Side query_side, std::vector<int64_t> shots, int64_t most_cells,
               int64_t support_slots, int64_t query_slots)
    : support_side(support_side),
      query_side(query_side),
      shots(std::move(shots)),
      halves{CellTable(most_cells), CellTable(most_cells)} {
  supports.reserve(support_slots);
  queries.reserve(query_slots);
}

void Visits::add(const Chunk& chunk) {
  const int64_t slots = chunk.ways * chunk.queries;
  for (int64_t i = 0; i < chunk.episodes; ++i) {
    const int64_t* query = chunk.query + i * slots;
    const int32_t* truth = chunk.truth ? chunk.truth + i * slots : nullptr;
    const int64_t asked = std::count_if(query, query + slots, [](int64_t row) { return row >= 0; });
    if (episodes.empty()) reference = asked;
    const int64_t first_way = ways.size();
    const Episode episode{first_way, first_way + chunk.ways, int(chunk.numbers[i] & 1),
                          float(reference) / asked};
    episodes.push_back(episode);
    CellTable& table = halves[episode.half];
    for (int64_t way = 0, slot = 0, end; way < chunk.ways; ++way, slot = end) {
      end = truth ? std::upper_bound(truth, truth + slots, way) - truth : slot + chunk.queries;
      const int32_t number = chunk.classes[i * chunk.ways + way];
      const int64_t first_query = queries.size(), first_support = supports.size();
      add_supports(chunk.support + (i * chunk.ways + way) * chunk.supports, chunk.supports,
                   support_side.first_stratum + number, table);
      add_queries(query + slot, end - slot, query_side.first_stratum + number, episode.weight,
                  table);
      ways.push_back({number, slot, first_query, int64_t(queries.size()), first_support,
                      int64_t(supports.size())});
    }
  }
}

void Visits::add_supports(const int64_t* rows, int64_t slots, int32_t stratum, CellTable& table) {
  int64_t slot = 0;
  for (int32_t shot = 0; shot < int32_t(shots.size()); ++shot) {
    for (; slot < std::min(slots, shots[shot]); ++slot) {
      if (rows[slot] < 0) continue;
      supports.push_back({table.find_or_add(support_side.unit(rows[slot]), stratum), shot});
    }
  }
}

void Visits::add_queries(const int64_t* rows, int64_t slots, int32_t stratum, float weight,
                         CellTable& table) {
  while (slots > 0 && rows[slots - 1] < 0) --slots;
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t row = rows[slot];
    const int32_t cell = row < 0 ? -1 : table.find_or_add(query_side.unit(row), stratum);
    queries.push_back(cell);
    if (cell >= 0) ++table.cells[cell].asked, table.cells[cell].weight += weight;
  }
}

}  // namespace fastproto
