// Each unit's effects on the accuracy, from two passes over which queries were right.
//
// A task is one half of the episodes at four shots. Tasks share nothing, so the sums do not depend
// on the number of threads.
#include <cmath>
#include <cstring>

#include "../common/table.h"
#include "../common/threads.h"
#include "../sampling/deck.h"
#include "visits.h"

namespace fastproto {
namespace {

constexpr int kShots = 4;
typedef float Floats __attribute__((vector_size(4 * kShots)));
typedef int32_t Ints __attribute__((vector_size(4 * kShots)));

Floats where(Ints mask, Floats values) { return Floats(mask & Ints(values)); }
Floats at_least(Floats values, float least) { return values > least ? values : Floats{} + least; }

class Task {
 public:
  Task(const Visits& visits, const EffectsJob& job) : visits_(visits), job_(job) {}

  void run(int half, int32_t first_shot) {
    half_ = half, first_shot_ = first_shot;
    sums_.assign(cells().size(), Sums{});
    strata_.assign(job_.strata, Stratum{});
    sum_hits();
    expect_hits();
    sum_surprises();
    write_effects();
  }

 private:
  struct Sums {
    Floats expected;  // the weighted hits, and then their mean
    Floats as_support, uses, in_pairs;
  };
  struct Stratum {
    Floats hits, as_support, uses, in_pairs;
    float weight, episodes;
  };

  const std::vector<Cell>& cells() const { return visits_.halves[half_].cells; }

  Floats hits_of(int64_t query) const {
    int32_t bytes;  // little-endian; those past the last shot fill lanes that are never written
    std::memcpy(&bytes, job_.hits + query * visits_.shots.size() + first_shot_, kShots);
    return where((Ints{1, 1 << 8, 1 << 16, 1 << 24} & bytes) != 0, Floats{} + 1);
  }

  Ints is_used(const Visits::Support& support) const {
    return Ints{0, 1, 2, 3} + first_shot_ >= support.first_shot;
  }

  void sum_hits() {
    episodes_ = 0;
    for (const Visits::Episode& episode : visits_.episodes) {
      if (episode.half != half_) continue;
      ++episodes_;
      const int64_t last = visits_.ways[episode.last_way - 1].last_query;
      for (int64_t query = visits_.ways[episode.first_way].first_query; query < last; ++query) {
        const int32_t cell = visits_.queries[query];
        if (cell >= 0) sums_[cell].expected += hits_of(query) * episode.weight;
      }
    }
  }

  // A query's own difficulty says nothing of the supports, so the second pass takes it out. A
  // cell's mean includes each visit that it is set against, which the stretch undoes.
  void expect_hits() {
    for (size_t i = 0; i < sums_.size(); ++i) {
      Stratum& stratum = strata_[cells()[i].stratum];
      stratum.hits += sums_[i].expected, stratum.weight += cells()[i].weight;
    }
    stretches_.resize(sums_.size()), signs_.resize(sums_.size());
    for (size_t i = 0; i < sums_.size(); ++i) {
      const Cell& cell = cells()[i];
      const Stratum& stratum = strata_[cell.stratum];
      const Floats usual = stratum.hits / std::max(stratum.weight, 1e-30f);
      write(0, i, sums_[i].expected - cell.weight * usual);
      sums_[i].expected = cell.asked > 1 ? sums_[i].expected / cell.weight : usual;
      stretches_[i] = cell.asked > 1 ? cell.asked / (cell.asked - 1.0f) : 1;
      signs_[i] = float(random_word(0, cell.unit) & 2) - 1;
    }
  }

  // A support's effect is the surprise of its episodes. A query's pair effect is its effects with
  // the supports of its class, each with a random sign: its square estimates the sum of theirs.
  void sum_surprises() {
    const Visits::Support* supports = visits_.supports.data();
    for (const Visits::Episode& episode : visits_.episodes) {
      if (episode.half != half_) continue;
      Floats total = {};
      for (int64_t at = episode.first_way; at < episode.last_way; ++at) {
        const Visits::Way& way = visits_.ways[at];
        ++strata_[way.number].episodes;
        Floats balance = {};
        for (int64_t i = way.first_support; i < way.last_support; ++i) {
          balance += where(is_used(supports[i]), Floats{} + signs_[supports[i].cell]);
        }
        for (int64_t query = way.first_query; query < way.last_query; ++query) {
          const int32_t cell = visits_.queries[query];
          if (cell < 0) continue;
          const Floats surprise =
              (hits_of(query) - sums_[cell].expected) * (episode.weight * stretches_[cell]);
          total += surprise, sums_[cell].in_pairs += surprise * balance;
        }
      }
      const int64_t last = visits_.ways[episode.last_way - 1].last_support;
      for (int64_t i = visits_.ways[episode.first_way].first_support; i < last; ++i) {
        Sums& sums = sums_[supports[i].cell];
        sums.as_support += where(is_used(supports[i]), total);
        sums.uses += where(is_used(supports[i]), Floats{} + 1);
      }
    }
  }

  void write_effects() {
    for (size_t i = 0; i < sums_.size(); ++i) {
      Stratum& stratum = strata_[cells()[i].stratum];
      stratum.as_support += sums_[i].as_support, stratum.uses += sums_[i].uses;
      stratum.in_pairs += sums_[i].in_pairs;
    }
    for (size_t i = 0; i < sums_.size(); ++i) {
      if (job_.places[half_][i] < 0) continue;
      const Cell& cell = cells()[i];
      const int64_t number = cell.stratum % job_.classes;
      const Stratum &own = strata_[cell.stratum], &drawn = strata_[number];
      // A row among the supports displaces another of its class, which hides part of its effect.
      const float rows = job_.class_rows[number];
      const Floats unhide = (rows - 1) / at_least(rows - drawn.uses / drawn.episodes, 1);
      const Sums& sums = sums_[i];
      write(1, i, unhide * (sums.as_support - sums.uses * own.as_support / at_least(own.uses, 1)));
      write(2, i,
            unhide * (sums.in_pairs - cell.weight * own.in_pairs / std::max(own.weight, 1e-30f)));
    }
  }

  // Adds a cell's effect of one kind to its unit's.
  void write(int kind, int64_t cell, Floats effect) const {
    const int64_t place = job_.places[half_][cell], shots = visits_.shots.size();
    if (place < 0) return;
    // Centring on a stratum's own mean took one of its cells' worth of variance.
    const float size = job_.stratum_cells[cells()[cell].stratum];
    effect *= std::sqrt(size / std::max(size - 1, 1.0f)) / (visits_.reference * episodes_);
    float* to = job_.effects + ((kind * 2 + half_) * shots + first_shot_) * job_.units + place;
    for (int64_t lane = 0; lane < std::min<int64_t>(kShots, shots - first_shot_); ++lane) {
      to[lane * job_.units] += effect[lane];
    }
  }

  const Visits& visits_;
  const EffectsJob& job_;
  int half_ = 0;
  int32_t first_shot_ = 0;
  int64_t episodes_ = 0;
  std::vector<Sums> sums_;                // of each cell
  std::vector<float> stretches_, signs_;  // likewise
  std::vector<Stratum> strata_;           // those of the supports first
};

}  // namespace

void sum_effects(const Visits& visits, const EffectsJob& job, int threads) {
  share_work(2 * ceil_div(visits.shots.size(), kShots), threads, [&](WorkQueue& queue) {
    Task task(visits, job);
    for (int64_t number, end; queue.take(number, end);) {
      for (; number < end; ++number) task.run(number % 2, number / 2 * kShots);
    }
  });
}

}  // namespace fastproto
