#include "batch.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <string>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fastproto {
namespace {

[[noreturn]] void refuse(const Batch& batch, int64_t episode, const std::string& fault) {
  const std::string where = batch.episodes > 1 ? " (episode " + std::to_string(episode) + ")" : "";
  throw std::invalid_argument(fault + where);
}

std::string unsupported(int64_t label) {
  return "query_labels holds " + std::to_string(label) + ", which no support has";
}

void check_range(const Batch& batch, int64_t episode, const char* argument, int64_t label) {
  if (label >= 0 && label < batch.ways) return;
  refuse(batch, episode,
         std::string(argument) + " holds " + std::to_string(label) +
             ", but with ways=" + std::to_string(batch.ways) + " labels run from 0 to " +
             std::to_string(batch.ways - 1));
}

}  // namespace

RealQueries::RealQueries(const Batch& batch) : starts(batch.episodes + 1) {
  rows.reserve(batch.episodes * batch.query.table.rows);
  for (int64_t episode = 0; episode < batch.episodes; ++episode) {
    for (int64_t row = 0; row < batch.query.table.rows; ++row) {
      if (batch.query.label(episode, row) != kPadding) rows.push_back(row);
    }
    starts[episode + 1] = rows.size();
  }
}

std::vector<int64_t> count_supports(const Batch& batch) {
  std::vector<int64_t> all_counts(batch.episodes * batch.ways);
  for (int64_t episode = 0; episode < batch.episodes; ++episode) {
    int64_t* counts = &all_counts[episode * batch.ways];
    int64_t classes = 0;
    for (int64_t row = 0; row < batch.support.table.rows; ++row) {
      const int64_t label = batch.support.label(episode, row);
      if (label == kPadding) continue;
      check_range(batch, episode, "support_labels", label);
      classes += counts[label]++ == 0;
    }
    for (int64_t row = 0; batch.is_loss() && row < batch.query.table.rows; ++row) {
      const int64_t label = batch.query.label(episode, row);
      if (label == kPadding) continue;
      check_range(batch, episode, "query_labels", label);
      if (counts[label] == 0) refuse(batch, episode, unsupported(label));
      if (classes < 2) {
        refuse(batch, episode, "support_labels holds one class, and a loss needs two");
      }
    }
  }
  return all_counts;
}

int64_t renumber(int64_t episodes, int64_t* labels, int64_t supports, int64_t* asked,
                 int64_t queries) {
  size_t most = 0;
  std::vector<int64_t> classes;
  auto place = [&](int64_t label) {
    if (label == kPadding) return label;
    const auto found = std::lower_bound(classes.begin(), classes.end(), label);
    if (found == classes.end() || *found != label) throw std::invalid_argument(unsupported(label));
    return int64_t(found - classes.begin());
  };
  for (; episodes--; labels += supports, asked += queries) {
    classes.clear();
    std::remove_copy(labels, labels + supports, std::back_inserter(classes), kPadding);
    std::sort(classes.begin(), classes.end());
    classes.erase(std::unique(classes.begin(), classes.end()), classes.end());
    std::transform(labels, labels + supports, labels, place);
    std::transform(asked, asked + queries, asked, place);
    most = std::max(most, classes.size());
  }
  return most;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  if (!data || bytes < 2 * kHugePage) return;
  const int64_t address = reinterpret_cast<intptr_t>(data), begin = round_up(address, kHugePage);
  madvise(reinterpret_cast<void*>(begin), (address + bytes - begin) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace fastproto
