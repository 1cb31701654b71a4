// Reading rows of any element type as centred float32 vectors.

FASTPROTO_INLINE Floats widen(const float* from) { return load<Floats>(from); }
FASTPROTO_INLINE Floats widen(const Half* from) { return load_halves(from); }
FASTPROTO_INLINE Floats widen(const BFloat* from) {
  return Floats(__builtin_convertvector(load<Vector<uint16_t>>(from), Vector<uint32_t>) << 16);
}

// The type of the point that rows of T are centred on.
template <class T>
using Centre = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The kLanes channels of a row from `channel` on.
struct WholeVector {
  int64_t channel;

  template <class T>
  FASTPROTO_INLINE Floats centred(const T* row, const Centre<T>* centre) const {
    return widen(row + channel) - widen(centre + channel);
  }
  // Subtracting before narrowing keeps the digits that lie under a shared offset.
  FASTPROTO_INLINE Floats centred(const double* row, const double* centre) const {
    Vector<double> from, origin;
    std::memcpy(&from, row + channel, sizeof from);
    std::memcpy(&origin, centre + channel, sizeof origin);
    return __builtin_convertvector(from - origin, Floats);
  }
};

// The channels past a row's last whole vector, and zeros. Distances do not depend on the order of
// channels, so this reads the vector that ends with the row and blanks the lanes already seen.
struct LastVector {
  int64_t dim;

  template <class T>
  FASTPROTO_INLINE Floats centred(const T* row, const Centre<T>* centre) const {
    if (dim > kLanes) {
      const Ints unseen = lane_numbers() >= int32_t(kLanes - dim % kLanes);
      return unseen ? WholeVector{dim - kLanes}.centred(row, centre) : Floats{};
    }
    T short_row[kLanes] = {};
    Centre<T> short_centre[kLanes] = {};
    FASTPROTO_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane < dim) short_row[lane] = row[lane], short_centre[lane] = centre[lane];
    }
    return WholeVector{0}.centred(short_row, short_centre);
  }
};

// Calls visit(number, reader) for the vectors begin..end of a row of `dim` channels.
template <class Visit>
FASTPROTO_INLINE void for_each_vector(int64_t dim, int64_t begin, int64_t end, Visit visit) {
  const int64_t whole = std::min(end, dim / kLanes);
  for (int64_t number = begin; number < whole; ++number)
    visit(number, WholeVector{number * kLanes});
  if (whole < end) visit(whole, LastVector{dim});
}

// sums[channel] += row[channel] in float64; `sums` is padded to whole vectors.
template <class T>
inline void add_exactly(const T* row, int64_t dim, double* sums) {
  if constexpr (std::is_floating_point_v<T>) {
    for (int64_t channel = 0; channel < dim; ++channel) sums[channel] += row[channel];
  } else {
    auto add = [](const T* from, double* to) {
      const Floats values = widen(from);
      for (int lane = 0; lane < kLanes; ++lane) to[lane] += values[lane];
    };
    const int64_t whole = dim - dim % kLanes;
    for (int64_t channel = 0; channel < whole; channel += kLanes)
      add(row + channel, sums + channel);
    if (whole < dim) {
      T rest[kLanes] = {};
      std::copy(row + whole, row + dim, rest);
      add(rest, sums + whole);
    }
  }
}
