#include "sampler.h"

#include "deck.h"
#include "../common/threads.h"

namespace fastproto {

void sample_episodes(const SampleJob& job, int64_t stream, int threads) {
  const int64_t largest = job.classes.largest_deck();
  share_work(job.episodes, threads, [&](WorkQueue& queue) {
    Deck deck(largest);
    std::vector<int64_t> chosen(job.ways), rows(job.queries + job.shots);
    for (int64_t episode, end; queue.take(episode, end);) {
      int64_t* support = job.support + episode * job.ways * job.shots;
      int64_t* query = job.query + episode * job.ways * job.queries;
      for (; episode < end; ++episode) {
        const uint64_t key = random_word(job.key, job.number(episode));
        deck.draw(random_word(key, 0), job.classes.count, job.ways, chosen.data(),
                  [](int64_t card) { return card; });
        for (int64_t way = 0; way < job.ways; ++way) {
          const int64_t number = chosen[way], place = episode * job.ways + way;
          const int64_t queries = job.queries_at(place);
          const int64_t shots =
              std::min(job.supports_at(place), job.classes.sizes[number] - queries);
          deck.draw(random_word(key, 1 + stream * job.ways + way), job.classes.sizes[number],
                    queries + shots, rows.data(),
                    [&](int64_t card) { return job.classes.row(number, card); });
          query = std::fill_n(std::copy_n(rows.begin(), queries, query), job.queries - queries, -1);
          support = std::fill_n(std::copy_n(rows.begin() + queries, shots, support),
                                job.shots - shots, -1);
        }
      }
    }
  });
}

}  // namespace fastproto
