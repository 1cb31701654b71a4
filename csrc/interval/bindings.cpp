// The Python face of the interval for fresh rows.
#include "../common/binding.h"
#include "visits.h"

using namespace fastproto;

namespace {

Side make_side(Address groups, int64_t first_unit, int64_t first_stratum) {
  return {at<int64_t>(groups), first_unit, first_stratum};
}

void add(Visits& visits, std::array<int64_t, 4> sizes, Address numbers, Address classes,
         Address support, Address query, Address truth, int threads) {
  const auto [episodes, ways, supports, queries] = sizes;
  visits.add({episodes, ways, supports, queries, at<int64_t>(numbers), at<int64_t>(classes),
              at<int64_t>(support), at<int64_t>(query), at<int32_t>(truth)},
             threads);
}

void list_units(const Visits& visits, int half, Address to) {
  int64_t* units = at<int64_t>(to);
  for (const Cell& cell : visits.halves.at(half).table.cells) *units++ = cell.unit;
}

void mark_hits(const Visits& visits, int64_t first, int64_t count, int64_t slots,
               Address predictions, bool is_bytes, Address hits) {
  if (is_bytes) {
    visits.mark_hits(first, count, slots, at<uint8_t>(predictions), at<uint8_t>(hits));
  } else {
    visits.mark_hits(first, count, slots, at<int32_t>(predictions), at<uint8_t>(hits));
  }
}

void effects_of(const Visits& visits, Address hits, Address guesses, std::array<int64_t, 3> sizes,
                Address stratum_rows, Address stratum_cells, Address even_places,
                Address odd_places, Address effects, int threads) {
  const auto [classes, strata, units] = sizes;
  const std::array<const int64_t*, 2> places{at<int64_t>(even_places), at<int64_t>(odd_places)};
  sum_effects(visits,
              {at<uint8_t>(hits), at<float>(guesses), classes, strata, units,
               at<int64_t>(stratum_rows), at<int64_t>(stratum_cells), places, at<float>(effects)},
              threads);
}

}  // namespace

PYBIND11_MODULE(_interval, module) {
  py::class_<Side>(module, "Side", py::module_local()).def(py::init(&make_side));
  py::class_<Visits>(module, "Visits", py::module_local())
      .def(py::init<Side, Side, std::vector<int64_t>, int64_t, int64_t>())
      .def("add", add, WithoutGil())
      .def("queries",
           [](const Visits& visits, int half) { return visits.halves.at(half).queries.size(); })
      .def("cells",
           [](const Visits& visits, int half) { return visits.halves.at(half).table.cells.size(); })
      .def("list_units", list_units)
      .def("mark_hits", mark_hits, WithoutGil())
      .def("sum_effects", effects_of, WithoutGil());
}
