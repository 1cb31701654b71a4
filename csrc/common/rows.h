// Reading and writing rows of any element type.

FASTPROTO_INLINE Floats widen(const float* from) { return load<Floats>(from); }
FASTPROTO_INLINE Floats widen(const Half* from) { return load_halves(from); }
FASTPROTO_INLINE Floats widen(const BFloat* from) {
  return Floats(__builtin_convertvector(load<Vector<uint16_t>>(from), Vector<uint32_t>) << 16);
}

// The type in which rows of T are centred and summed.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The kLanes channels of a row from `channel` on.
struct WholeVector {
  int64_t channel;

  template <class T>
  FASTPROTO_INLINE Floats centred(const T* row, const Real<T>* centre) const {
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

// The channels past a row's last whole vector, then zeros.
struct LastVector {
  int64_t dim;

  template <class T>
  FASTPROTO_INLINE Floats centred(const T* row, const Real<T>* centre) const {
    if (dim > kLanes) {  // read the vector that ends with the row, and shift it down
      const Floats pair[2] = {WholeVector{dim - kLanes}.centred(row, centre)};
      return load<Floats>(reinterpret_cast<const float*>(pair) + kLanes - dim % kLanes);
    }
    T short_row[kLanes] = {};
    Real<T> short_centre[kLanes] = {};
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

// `count` channels as Real<T>: the row itself, or a copy in `scratch`, which holds whole vectors.
template <class T>
FASTPROTO_INLINE const Real<T>* read_row(const T* row, int64_t count, Real<T>* scratch) {
  if constexpr (std::is_same_v<T, Real<T>>) {
    return row;
  } else {
    const int64_t whole = count - count % kLanes;
    for (int64_t at = 0; at < whole; at += kLanes) store(scratch + at, widen(row + at));
    if (whole < count) {
      T rest[kLanes] = {};
      std::copy(row + whole, row + count, rest);
      store(scratch + whole, widen(rest));
    }
    return scratch;
  }
}

// Both round to nearest even, and keep infinities and NaNs, which a gradient scaler looks for.
FASTPROTO_INLINE Ints narrow_bits(Floats x, BFloat) {
  const Ints bits = x == x ? Ints(x) : Ints{} + 0x7FC00000;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
FASTPROTO_INLINE Ints narrow_bits(Floats x, Half) {
  const Floats size = min(abs(x), splat(65536));
  const Ints normal = (Ints(size) - ((127 - 15) << 23) + 0xFFF + (Ints(size) >> 13 & 1)) >> 13;
  const Ints subnormal = Ints(size + 0.5f) - Ints(splat(0.5f));  // the sum's ulp is 2^-24
  const Ints bits = x == x ? (size < 0x1p-14f ? subnormal : normal) : Ints{} + 0x7E00;
  return bits | (Ints(x) >> 16 & 0x8000);
}

// Writes `count` channels as T. `values` holds whole vectors.
template <class T>
FASTPROTO_INLINE void write_row(const Real<T>* values, int64_t count, T* row) {
  if constexpr (std::is_same_v<T, Real<T>>) {
    std::copy_n(values, count, row);
  } else {
    for (int64_t at = 0; at < count; at += kLanes) {
      const auto bits =
          __builtin_convertvector(narrow_bits(widen(values + at), T{}), Vector<uint16_t>);
      if (at + kLanes <= count) {
        store(row + at, bits);
      } else {
        std::memcpy(row + at, &bits, (count - at) * sizeof(T));
      }
    }
  }
}

// sums += row, in float64.
template <class T>
inline void add_exactly(const T* row, int64_t dim, double* sums) {
  constexpr int64_t kRun = 256;
  Real<T> scratch[kRun];
  for (int64_t begin = 0; begin < dim; begin += kRun) {
    const int64_t count = std::min(kRun, dim - begin);
    const Real<T>* values = read_row(row + begin, count, scratch);
    for (int64_t i = 0; i < count; ++i) sums[begin + i] += values[i];
  }
}
