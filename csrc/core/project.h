// Gathered rows, multiplied by a few directions and written row by row.

template <class T>
class RowProjector {
 public:
  RowProjector(const Table& table, const Real<T>* centre, int64_t columns)
      : table_(table),
        centre_(centre),
        columns_(columns),
        group_(GroupProduct<T>::rows_in_group(table.dim, columns)),
        product_(table.dim, columns),
        rows_(2 * group_) {}

  // Writes the products of the rows numbers[first..last - 1], each at place(i). `numbers` goes on
  // until `end`, and directions are `stride` vectors apart.
  template <class Place>
  void project(const int64_t* numbers, int64_t first, int64_t last, int64_t end,
               const Floats* directions, int64_t stride, Place place) {
    for (const int64_t columns = columns_; first < last; first += group_) {
      const int64_t count = std::min(group_, last - first);
      for (int64_t i = 0; i < 2 * group_; ++i) {
        rows_[i] = table_.row<T>(numbers[std::min(first + i, end - 1)]);
      }
      product_.multiply(rows_, count, centre_, directions, stride, rows_ + count,
                        group_);
      for (int64_t i = 0; i < count; ++i) {
        const Floats* products = product_.products(i / kLanes);
        float* to = place(first + i);
        for (int64_t column = 0; column < columns; ++column)
          to[column] = products[column][i % kLanes];
      }
    }
  }

 private:
  const Table& table_;
  const Real<T>* centre_;
  const int64_t columns_, group_;
  GroupProduct<T> product_;
  Buffer<const T*> rows_;  // this group's, then those that follow it
};
