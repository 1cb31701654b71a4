// Episodes that keep groups apart.
//
// Way by way, the groups of random rows are held out until they hold enough queries. A group is
// passed over if some way of the episode needs it for supports. Queries then come from the held
// groups and supports from all the others, so the supports are as varied as the data allows.
#include "deck.h"
#include "sampler.h"
#include "../common/threads.h"

namespace fastproto {
namespace {

class GroupSampler {
 public:
  GroupSampler(const SampleJob& job, const Groups& groups, int64_t least_shots, int64_t largest)
      : job_(job),
        groups_(groups),
        least_shots_(least_shots),
        deck_(largest),
        chosen_(job.ways),
        ways_(job.ways),
        way_of_(job.classes.count, -1),
        is_held_(groups.count) {}

  // Returns -1, or the class that stood in the way of the last attempt.
  int64_t deal(int64_t episode, int64_t attempts) {
    const uint64_t key = random_word(job_.key, job_.number(episode));
    deck_.draw(random_word(key, 0), job_.classes.count, job_.ways, chosen_.data(),
               [](int64_t card) { return card; });
    for (int64_t way = 0; way < job_.ways; ++way) {
      way_of_[chosen_[way]] = way;
      ways_[way].spare = job_.classes.sizes[chosen_[way]] - least_shots_;
      ways_[way].queries = job_.queries_at(episode * job_.ways + way);
    }
    // A dead end may be an earlier way's doing, so each attempt starts from the way that met it.
    int64_t stuck = 0, attempt = 0;
    do {
      release(0);
      stuck = hold_for_all(random_word(random_word(key, 1), attempt), stuck);
    } while (stuck >= 0 && ++attempt < attempts);
    for (int64_t way = 0; stuck < 0 && way < job_.ways; ++way) {
      draw_rows(random_word(key, 2 + way), way, episode * job_.ways + way);
    }
    release(0);
    for (const int64_t number : chosen_) way_of_[number] = -1;
    return stuck < 0 ? -1 : chosen_[stuck];
  }

 private:
  static constexpr int kTriesForOneWay = 32;

  struct Way {
    int64_t queries;                 // that it needs
    int64_t spare;                   // rows that its supports can still do without
    std::vector<const Cell*> cells;  // the held ones
    std::vector<int64_t> ends{0};    // their running count of queries, from 0
  };

  // Returns -1, or the way for which too few queries could be held.
  int64_t hold_for_all(uint64_t key, int64_t first) {
    for (int64_t turn = 0; turn < job_.ways; ++turn) {
      const int64_t way = (first + turn) % job_.ways;
      const size_t kept = held_.size();
      for (int tries = 0; !hold_for(random_word(key, turn * kTriesForOneWay + tries), way);) {
        const bool had_choices = held_.size() > kept;
        release(kept);
        if (!had_choices || ++tries == kTriesForOneWay) return way;
      }
    }
    return -1;
  }

  bool hold_for(uint64_t key, int64_t way) {
    auto is_short = [&](int64_t = 0) { return ways_[way].ends.back() < ways_[way].queries; };
    deck_.deal(key, groups_.pool.sizes[chosen_[way]], is_short, [&](int64_t card) {
      const int64_t group = groups_.of_queries[groups_.pool.row(chosen_[way], card)];
      if (!is_held_[group] && can_spare(group)) hold(group);
    });
    return !is_short();
  }

  // Calls visit(way, cell) for the group's cells in this episode's classes.
  template <class Visit>
  void for_each_cell(int64_t group, Visit visit) {
    for (int64_t i = groups_.first_cells[group]; i < groups_.first_cells[group + 1]; ++i) {
      const Cell& cell = groups_.cells[i];
      if (const int64_t way = way_of_[cell.number]; way >= 0) visit(ways_[way], cell);
    }
  }

  bool can_spare(int64_t group) {
    bool can = true;
    for_each_cell(group, [&](Way& way, const Cell& cell) { can &= cell.supports <= way.spare; });
    return can;
  }

  void hold(int64_t group) {
    is_held_[group] = true;
    held_.push_back(group);
    for_each_cell(group, [](Way& way, const Cell& cell) {
      way.spare -= cell.supports;
      way.cells.push_back(&cell);
      way.ends.push_back(way.ends.back() + cell.queries);
    });
  }

  // Lets go of all but the first `kept` held groups.
  void release(size_t kept) {
    for (; held_.size() > kept; held_.pop_back()) {
      is_held_[held_.back()] = false;
      for_each_cell(held_.back(), [](Way& way, const Cell& cell) {
        way.spare += cell.supports;
        way.cells.pop_back();
        way.ends.pop_back();
      });
    }
  }

  // `place` numbers the way among those of all the job's episodes.
  void draw_rows(uint64_t key, int64_t way, int64_t place) {
    const Way& held = ways_[way];
    int64_t* query = job_.query + place * job_.queries;
    std::fill(query + held.queries, query + job_.queries, -1);
    deck_.draw(random_word(key, 0), held.ends.back(), held.queries, query, [&](int64_t card) {
      const auto start = std::upper_bound(held.ends.begin(), held.ends.end(), card) - 1;
      const Cell* cell = held.cells[start - held.ends.begin()];
      return groups_.by_cell[cell->first + card - *start];
    });
    int64_t *support = job_.support + place * job_.shots, *full = support + job_.shots;
    deck_.deal(
        random_word(key, 1), job_.classes.sizes[chosen_[way]],
        [&](int64_t) { return support < full; },
        [&](int64_t card) {
          const int64_t row = job_.classes.row(chosen_[way], card);
          if (!is_held_[groups_.of_supports[row]]) *support++ = row;
        });
    std::fill(support, full, -1);
  }

  const SampleJob& job_;
  const Groups& groups_;
  const int64_t least_shots_;
  Deck deck_;
  std::vector<int64_t> chosen_;  // each way's class
  std::vector<Way> ways_;
  std::vector<int64_t> way_of_;  // each class's way, or -1
  std::vector<char> is_held_;
  std::vector<int64_t> held_;
};

}  // namespace

int64_t sample_apart(const SampleJob& job, const Groups& groups, int64_t least_shots,
                     int64_t attempts, int threads) {
  const int64_t largest = std::max(job.classes.largest_deck(), groups.pool.largest_deck());
  std::atomic<int64_t> failed{-1};
  share_work(job.episodes, threads, [&](WorkQueue& queue) {
    GroupSampler group_sampler(job, groups, least_shots, largest);
    for (int64_t episode, end; queue.take(episode, end);) {
      for (; episode < end && failed < 0; ++episode) {
        if (const int64_t stuck = group_sampler.deal(episode, attempts); stuck >= 0) failed = stuck;
      }
    }
  });
  return failed;
}

}  // namespace fastproto
