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
  Task(const Visits& visits, const EffectsJob& job, int half, int32_t first_shot)
      : job_(job),
        half_(half),
        first_shot_(first_shot),
        shots_(visits.shots.size()),
        visits_(visits.halves[half]),
        cells_(visits_.table.cells),
        hits_(job.hits + visits.first_hit(half) + first_shot),
        queries_(cells_.size()),
        supports_(cells_.size()),
        pairs_(cells_.size()),
        signs_(cells_.size()),
        strata_(job.strata) {}

  void run() {
    sum_hits();
    expect_hits();
    sum_surprises();
    write_effects();
  }

 private:
  struct AsQuery {
    Floats expected;  // the weighted hits, and then their mean
    float weight, visits, stretch;
  };
  struct AsSupport {
    Floats surprises, uses;
  };
  struct Stratum {
    Floats hits, surprises, uses, pairs;
    float weight, visits, episodes;
  };

  int64_t lanes() const { return std::min<int64_t>(kShots, shots_ - first_shot_); }

  Floats hits_of(int64_t query) const {
    int32_t bytes;  // little-endian; those past the last shot fill lanes that are never written
    std::memcpy(&bytes, hits_ + query * shots_, kShots);
    return where((Ints{1, 1 << 8, 1 << 16, 1 << 24} & bytes) != 0, Floats{} + 1);
  }

  Floats surprise_of(int64_t query, int32_t cell) const {
    return (hits_of(query) - queries_[cell].expected) * queries_[cell].stretch;
  }

  Ints is_used(const Parity::Support& support) const {
    return Ints{1, 2, 3, 4} + first_shot_ > support.first_shot;
  }

  // Of each of an episode's queries. Where all episodes have as many, it is 1 and sums are exact.
  float weight_of(const Parity::Episode& episode) const {
    return float(visits_.episodes[0].queries) / episode.queries;
  }

  void sum_hits() {
    for (const Parity::Episode& episode : visits_.episodes) {
      const float weight = weight_of(episode);
      const int64_t last = visits_.ways[episode.last_way - 1].last_query;
      for (int64_t query = visits_.ways[episode.first_way].first_query; query < last; ++query) {
        if (visits_.queries[query] < 0) continue;
        AsQuery& sums = queries_[visits_.queries[query]];
        sums.expected += hits_of(query) * weight, sums.weight += weight, sums.visits += 1;
      }
    }
  }

  // A query's own difficulty says nothing of the supports, so the second pass takes it out. A
  // cell's mean includes each visit that it is set against, which the stretch undoes.
  void expect_hits() {
    for (size_t i = 0; i < cells_.size(); ++i) {
      Stratum& stratum = strata_[cells_[i].stratum];
      stratum.hits += queries_[i].expected, stratum.weight += queries_[i].weight;
    }
    for (size_t i = 0; i < cells_.size(); ++i) {
      AsQuery& sums = queries_[i];
      const Stratum& stratum = strata_[cells_[i].stratum];
      const Floats usual = stratum.hits / std::max(stratum.weight, 1e-30f);
      write(0, i, sums.expected - sums.weight * usual);
      sums.expected = sums.visits > 1 ? sums.expected / sums.weight : usual;
      sums.stretch = sums.visits > 1 ? sums.visits / (sums.visits - 1) : 1;
      signs_[i] = int(random_word(0, cells_[i].unit) & 2) - 1;
    }
  }

  // A support's effect is the surprise of its episodes. A query's pair effect is its effects with
  // the supports of its class, each with a random sign: its square estimates the sum of theirs.
  void sum_surprises() {
    const Parity::Support* supports = visits_.supports.data();
    for (const Parity::Episode& episode : visits_.episodes) {
      const float weight = weight_of(episode);
      Floats total = {};
      for (int64_t at = episode.first_way; at < episode.last_way; ++at) {
        const Parity::Way& way = visits_.ways[at];
        ++strata_[way.number].episodes;
        Ints signs = {};
        for (int64_t i = way.first_support; i < way.last_support; ++i) {
          signs += is_used(supports[i]) & int32_t(signs_[supports[i].cell]);
        }
        const Floats balance = __builtin_convertvector(signs, Floats) * weight;
        Floats sum = {};
        for (int64_t query = way.first_query; query < way.last_query; ++query) {
          const int32_t cell = visits_.queries[query];
          if (cell < 0) continue;
          const Floats surprise = surprise_of(query, cell);
          sum += surprise, pairs_[cell] += surprise * balance;
        }
        total += sum * weight;
      }
      const int64_t last = visits_.ways[episode.last_way - 1].last_support;
      for (int64_t i = visits_.ways[episode.first_way].first_support; i < last; ++i) {
        AsSupport& sums = supports_[supports[i].cell];
        const Ints used = is_used(supports[i]);
        sums.surprises += where(used, total), sums.uses += where(used, Floats{} + 1);
      }
      if (job_.guesses) credit_queries(episode, total);
    }
  }

  // A transductive method's queries also act as supports do, on the surprise of all the others.
  void credit_queries(const Parity::Episode& episode, Floats total) {
    const float weight = weight_of(episode);
    const int64_t last = visits_.ways[episode.last_way - 1].last_query;
    for (int64_t query = visits_.ways[episode.first_way].first_query; query < last; ++query) {
      const int32_t cell = visits_.queries[query];
      if (cell >= 0) supports_[cell].surprises += total - surprise_of(query, cell) * weight;
    }
  }

  void write_effects() {
    const float as_support = job_.guesses ? 1 : 0;  // what a visit as a query counts for
    Floats guesses = {};
    if (job_.guesses) std::memcpy(&guesses, job_.guesses + first_shot_, lanes() * sizeof(float));
    for (size_t i = 0; i < cells_.size(); ++i) {
      Stratum& stratum = strata_[cells_[i].stratum];
      stratum.surprises += supports_[i].surprises, stratum.uses += supports_[i].uses;
      stratum.pairs += pairs_[i], stratum.visits += queries_[i].visits;
    }
    for (size_t i = 0; i < cells_.size(); ++i) {
      if (job_.places[half_][i] < 0) continue;
      const AsQuery& query = queries_[i];
      const int64_t stratum = cells_[i].stratum, number = stratum % job_.classes;
      const Stratum &own = strata_[stratum], &drawn = strata_[number];
      const float rows = job_.stratum_rows[stratum], class_rows = job_.stratum_rows[number];
      const float weight = std::max(own.weight, 1e-30f);

      // A row that is drawn displaces another of its class, which hides part of its effect.
      const Floats uses = own.uses + as_support * own.visits, spare = rows - uses / drawn.episodes;
      const Floats usual =
          (supports_[i].uses + as_support * query.visits) * own.surprises / at_least(uses, 1);
      Floats effect = (supports_[i].surprises - usual) * (rows - 1) / at_least(spare, 1);
      if (job_.guesses && own.visits > 0) {
        // Rows that are in every episode of their class hide all of it.
        const Floats guess = guesses * query.weight * (query.expected - own.hits / weight);
        effect = spare < 0.5f ? guess : effect;
      }
      write(1, i, effect);

      const Floats pairs = pairs_[i] - query.weight * own.pairs / weight;
      write(2, i, pairs * (class_rows - 1) / at_least(class_rows - drawn.uses / drawn.episodes, 1));
    }
  }

  // Adds a cell's effect of one kind to its unit's.
  void write(int kind, int64_t cell, Floats effect) const {
    const int64_t place = job_.places[half_][cell];
    if (place < 0) return;
    // Centring on a stratum's own mean took one of its cells' worth of variance.
    const float size = job_.stratum_cells[cells_[cell].stratum];
    effect *= std::sqrt(size / std::max(size - 1, 1.0f)) /
              (visits_.episodes[0].queries * visits_.episodes.size());
    float* to = job_.effects + ((kind * 2 + half_) * shots_ + first_shot_) * job_.units + place;
    for (int64_t lane = 0; lane < lanes(); ++lane) {
      to[lane * job_.units] += effect[lane];
    }
  }

  const EffectsJob& job_;
  const int half_;
  const int32_t first_shot_;
  const int64_t shots_;
  const Parity& visits_;
  const std::vector<Cell>& cells_;
  const uint8_t* const hits_;
  // For each cell.
  std::vector<AsQuery> queries_;
  std::vector<AsSupport> supports_;
  std::vector<Floats> pairs_;
  std::vector<int16_t> signs_;
  std::vector<Stratum> strata_;  // those of the supports first
};

}  // namespace

void sum_effects(const Visits& visits, const EffectsJob& job, int threads) {
  share_work(2 * ceil_div(visits.shots.size(), kShots), threads, [&](WorkQueue& queue) {
    for (int64_t number, end; queue.take(number, end);) {
      for (; number < end; ++number) Task(visits, job, number % 2, number / 2 * kShots).run();
    }
  });
}

}  // namespace fastproto
