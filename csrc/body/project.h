// Each episode's rows, gathered and multiplied by that episode's own
// directions.

template <class T>
inline void project_as(const ProjectJob& job, WorkQueue& queue) {
  const int64_t dim = job.table.dim, stride = round_up(dim, 16) / kLanes;
  const int64_t group = GroupProduct<T>::rows_in_group(dim, job.columns);
  GroupProduct<T> product(dim, job.columns);
  const std::vector<Real<T>> origin(dim);
  Buffer<const T*> rows(2 * group);  // this group's, then those that follow it
  for (int64_t episode, end; queue.take(episode, end);) {
    for (; episode < end; ++episode) {
      const Floats* directions =
          reinterpret_cast<const Floats*>(job.directions) +
          episode * job.columns * stride;
      for (int64_t first = episode * job.rows, last = first + job.rows;
           first < last; first += group) {
        const int64_t count = std::min(group, last - first);
        for (int64_t i = 0; i < 2 * group; ++i) {
          rows[i] = job.table.row<T>(
              job.numbers[std::min(first + i, job.episodes * job.rows - 1)]);
        }
        product.multiply(rows, ceil_div(count, kLanes), origin.data(),
                         directions, stride, rows + count, group);
        for (int64_t i = 0; i < count; ++i) {
          const Floats* products = product.products(i / kLanes);
          for (int64_t column = 0; column < job.columns; ++column) {
            job.products[(first + i) * job.columns + column] =
                products[column][i % kLanes];
          }
        }
      }
    }
  }
}

inline void project(const ProjectJob& job, int threads) {
  with_element_type(job.table.dtype, [&](auto element) {
    share_work(job.episodes, threads, [&](WorkQueue& queue) {
      project_as<decltype(element)>(job, queue);
    });
  });
}
