// Where an episode's rows lie in memory, with its empty query slots squeezed out.

template <class T>
class EpisodeRows {
 public:
  // Queries are scored `group` at a time.
  EpisodeRows(const ScoreJob& job, int64_t group)
      : supports(job.ways * job.shots.back()),
        queries(job.ways * job.queries + kLanes),
        labels(job.ways * job.queries + kLanes),
        slots(job.ways * job.queries),
        upcoming(job.ways * (job.shots.back() + job.queries) + group),
        job_(job),
        group_(group) {}

  void locate(int64_t episode) {
    const int64_t ways = job_.ways, per_way = job_.queries, held = ways * job_.shots.back();
    const int64_t *support = job_.support + episode * held,
                  *query = job_.query + episode * ways * per_way;
    for (int64_t i = 0; i < held; ++i) {
      supports[i] = support[i] < 0 ? nullptr : job_.table.row<T>(support[i]);
    }
    int64_t found = 0;
    for (int64_t way = 0, slot = 0; way < ways; ++way) {
      for (const int64_t end = slot + per_way; slot < end; ++slot) {
        if (query[slot] < 0) continue;
        labels[found] = job_.truth ? job_.way_of(episode, slot) : way;
        queries[found] = job_.pool.row<T>(query[slot]), slots[found++] = slot;
      }
    }
    count = found;
    std::fill_n(queries + count, kLanes,
                supports[0]);  // completes the last panel
    std::fill_n(labels + count, kLanes, ways);

    const T** next = std::copy(queries + std::min(count, group_), queries + count, &upcoming[0]);
    if (episode + 1 < job_.episodes) {
      next = list_rows(job_.table, support + held, held, next);
      next = list_rows(job_.pool, query + ways * per_way, std::min(ways * per_way, group_), next);
    }
    ahead = next - &upcoming[0];
  }

  Buffer<const T*> supports;  // [ways, max(shots)], null in an empty slot
  Buffer<const T*> queries;   // [count]
  Buffer<int32_t> labels;     // [count], ascending
  Buffer<int64_t> slots;      // [count], where each query stood among [ways, queries]
  // [ahead], in order of use: this episode's later queries, then what the next one starts with.
  Buffer<const T*> upcoming;
  int64_t count = 0, ahead = 0;

 private:
  static const T** list_rows(const Table& table, const int64_t* rows, int64_t count, const T** to) {
    for (int64_t i = 0; i < count; ++i) {
      if (rows[i] >= 0) *to++ = table.row<T>(rows[i]);
    }
    return to;
  }

  const ScoreJob& job_;
  const int64_t group_;
};
