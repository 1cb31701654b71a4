// Where an episode's rows lie in memory, with the empty slots squeezed out.

// Supports come slot by slot, so that each shot's are a prefix of the next one's, and the first of
// them are one from each way, in order.
struct Supports {
  void locate(const ScoreJob& job, int64_t episode) {
    const int64_t slots = job.shots.back();
    const int64_t* indices = job.support + episode * job.ways * slots;
    rows.clear(), labels.clear(), counts.clear();
    for (int64_t shot = 0, slot = 0; shot < int64_t(job.shots.size()); ++shot) {
      for (; slot < job.shots[shot]; ++slot) {
        for (int64_t way = 0; way < job.ways; ++way) {
          const int64_t index = indices[way * slots + slot];
          if (index >= 0) rows.push_back(row_of(job.table, index)), labels.push_back(way);
        }
      }
      counts.push_back(rows.size());
    }
  }

  std::vector<Row> rows;
  std::vector<int64_t> labels;
  std::vector<int64_t> counts;  // at each shot
};

struct Queries {
  // Those in slots begin..end of the episode's [ways, queries].
  void locate(const ScoreJob& job, int64_t episode, int64_t begin, int64_t end) {
    const int64_t* indices = job.query + episode * job.ways * job.queries;
    clear();
    for (int64_t slot = begin, way = begin / job.queries; slot < end; ++slot) {
      way += slot == (way + 1) * job.queries;
      if (indices[slot] < 0) continue;
      add(row_of(job.pool, indices[slot]), job.truth ? job.way_of(episode, slot) : way, slot);
    }
  }

  void clear() { rows.clear(), labels.clear(), slots.clear(); }
  void add(Row row, int64_t label, int64_t slot) {
    rows.push_back(row), labels.push_back(label), slots.push_back(slot);
  }
  int64_t count() const { return rows.size(); }

  std::vector<Row> rows;
  std::vector<int64_t> labels, slots;
};
