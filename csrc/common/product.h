// Dot products of a panel of kLanes queries with a tile of prototypes.
//
// A vector holds a quad (four adjacent channels) from each of kQuads queries, and is multiplied by
// one prototype's quad, repeated. Packing therefore moves only whole quads, and four accumulators
// fold into one vector with a query in each lane, so that the softmax never crosses lanes.

constexpr int kQuads = kLanes / 4;
constexpr int kTileWidth = kRegisters == 32 ? 6 : 3;  // prototypes: 4 accumulators each
// Vectors along the channels in one pass, so that a panel (20 KiB) stays in the first-level cache.
constexpr int64_t kMaxDepth = 20 * 1024 / (kLanes * sizeof(Floats));

template <int kHalf>
struct InterleaveQuads {
  static constexpr int at(int lane) {
    const int quad = lane / 4;
    return quad % 2 * kLanes + (kHalf * kQuads / 2 + quad / 2) * 4 + lane % 4;
  }
};

// Swaps quad j of vector i with quad i of vector j.
FASTPROTO_INLINE void transpose_quads(Floats (&block)[kQuads]) {
  FASTPROTO_UNROLL
  for (int round = 1; round < kQuads; round *= 2) {
    Floats mixed[kQuads];
    FASTPROTO_UNROLL
    for (int i = 0; i < kQuads / 2; ++i) {
      mixed[2 * i] = shuffle<InterleaveQuads<0>>(block[i], block[i + kQuads / 2]);
      mixed[2 * i + 1] = shuffle<InterleaveQuads<1>>(block[i], block[i + kQuads / 2]);
    }
    FASTPROTO_UNROLL
    for (int i = 0; i < kQuads; ++i) block[i] = mixed[i];
  }
}

template <int kParity>
struct AlternateLanes {
  static constexpr int at(int lane) {
    return lane % 4 / 2 * kLanes + lane / 4 * 4 + lane % 2 * 2 + kParity;
  }
};

FASTPROTO_INLINE Floats add_neighbours(Floats a, Floats b) {
  return shuffle<AlternateLanes<0>>(a, b) + shuffle<AlternateLanes<1>>(a, b);
}

// Lane 4 * j + i of the result is the sum of quad j of sums[i].
FASTPROTO_INLINE Floats fold_quads(const Floats (&sums)[4]) {
  return add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
}

// Writes vectors begin..end of kLanes centred rows as a panel [quads along the row, 4], and returns
// their squared lengths over those channels.
template <class T>
FASTPROTO_OUTLINE Floats pack_panel(const T* const* rows, const Real<T>* centre, int64_t dim,
                                    int64_t begin, int64_t end, Floats* panel) {
  Floats squares[4] = {};
  for_each_vector(
      dim, begin, end, [&](int64_t number, auto reader) __attribute__((always_inline)) {
        Floats* to = panel + (number - begin) * kLanes;
        Floats blocks[4][kQuads];
        FASTPROTO_UNROLL
        for (int i = 0; i < 4; ++i) {
          FASTPROTO_UNROLL
          for (int j = 0; j < kQuads; ++j) blocks[i][j] = reader.centred(rows[4 * j + i], centre);
        }
        FASTPROTO_UNROLL
        for (int i = 0; i < 4; ++i) {
          transpose_quads(blocks[i]);
          FASTPROTO_UNROLL
          for (int j = 0; j < kQuads; ++j) {
            to[4 * j + i] = blocks[i][j];
            squares[i] += blocks[i][j] * blocks[i][j];
          }
        }
      });
  return fold_quads(squares);
}

// Rows that will be needed soon. The product walks along them in step with its own channels, which
// spreads the memory traffic evenly under the multiply-adds.
template <class T>
struct Lookahead {
  const T* const* rows;
  int64_t count, channel;
};

// A prefetch that misses the TLB holds up the multiply-adds behind it. Asking for all the pages of
// the upcoming rows at once lets their page walks overlap.
template <class T>
FASTPROTO_INLINE void touch_pages(const T* const* rows, int64_t count, int64_t dim) {
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = 0; at < dim; at += 4096 / sizeof(T)) __builtin_prefetch(rows[i] + at);
    __builtin_prefetch(rows[i] + dim - 1);
  }
}

// Deals a list of upcoming rows out to tiles, `share` rows each.
template <class T>
struct Prefetcher {
  Lookahead<T> left;
  int64_t share;

  FASTPROTO_INLINE Lookahead<T> next() {
    const Lookahead<T> taken{left.rows, std::min(share, left.count), left.channel};
    left.rows += taken.count;
    left.count -= taken.count;
    return taken;
  }
};

// totals[c] += panel . prototype c, over `depth` vectors. Prototypes are `stride` vectors apart.
template <int kWidth, class T>
FASTPROTO_INLINE void multiply_tile(const Floats* panel, const Floats* tile, int64_t stride,
                                    int64_t depth, Lookahead<T> ahead, Floats* totals) {
  Floats sums[kWidth][4] = {};
  const Floats* end = tile + depth;
  do {
    for (int64_t i = 0; i < ahead.count; ++i) __builtin_prefetch(ahead.rows[i] + ahead.channel);
    ahead.channel += kLanes;
    FASTPROTO_UNROLL
    for (int quad = 0; quad < kQuads; ++quad, panel += 4) {
      Floats repeated[kWidth];
      FASTPROTO_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        repeated[c] = repeat_quad(reinterpret_cast<const float*>(tile + c * stride) + 4 * quad);
      }
      FASTPROTO_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats queries = panel[i];
        FASTPROTO_UNROLL
        for (int c = 0; c < kWidth; ++c) sums[c][i] += queries * repeated[c];
      }
    }
  } while (++tile < end);
  FASTPROTO_UNROLL
  for (int c = 0; c < kWidth; ++c) totals[c] += fold_quads(sums[c]);
}

// totals[c] += panel . prototype c for `count` prototypes: whole tiles, then narrower ones.
template <int kWidth = kTileWidth, class T>
FASTPROTO_OUTLINE void multiply_panel(const Floats* panel, const Floats* prototypes, int64_t count,
                                      int64_t stride, int64_t depth, Prefetcher<T>& prefetcher,
                                      Floats* totals) {
  // A tile of one has too few accumulators to hide their latency, so none is left over.
  while (count >= kWidth && (kWidth < 3 || count != kWidth + 1)) {
    multiply_tile<kWidth>(panel, prototypes, stride, depth, prefetcher.next(), totals);
    count -= kWidth, prototypes += kWidth * stride, totals += kWidth;
  }
  if constexpr (kWidth > 1) {
    if (count) {
      multiply_panel<kWidth - 1>(panel, prototypes, count, stride, depth, prefetcher, totals);
    }
  }
}

// The products of a group of query rows with every prototype, blocked for the caches.
template <class T>
class GroupProduct {
 public:
  GroupProduct(int64_t dim, int64_t columns)
      : dim_(dim),
        columns_(columns),
        vectors_(ceil_div(dim, kLanes)),
        depth_(ceil_div(vectors_, ceil_div(vectors_, kMaxDepth))),
        group_(rows_in_group(dim, columns) / kLanes),
        panels_(group_ * depth_ * kLanes),
        products_(group_ * columns) {}

  // Prototypes that outgrow the second-level cache are taken in runs, each of which serves several
  // panels before the next is fetched.
  static int64_t rows_in_group(int64_t dim, int64_t columns) {
    return (columns * dim * int64_t{sizeof(float)} > kCachedBytes ? kMaxPanels : 1) * kLanes;
  }

  // `rows` holds `count` and then more, to whole panels, and prototypes are `stride` vectors apart.
  // The `ahead` rows at `upcoming` are prefetched meanwhile.
  void multiply(const T* const* rows, int64_t count, const Real<T>* centre,
                const Floats* prototypes, int64_t stride, const T* const* upcoming, int64_t ahead) {
    const int64_t panels = ceil_div(count, kLanes);
    const int64_t run =
        group_ == 1 ? columns_ : round_up(kRunBytes / (depth_ * sizeof(Floats)), kTileWidth);
    const int64_t share = ceil_div(ahead, panels * ceil_div(columns_, kTileWidth));
    touch_pages(upcoming, ahead, dim_);
    std::fill_n(&products_[0], panels * columns_, Floats{});
    std::fill_n(lengths_, panels, Floats{});
    for (int64_t begin = 0; begin < vectors_; begin += depth_) {
      const int64_t depth = std::min(depth_, vectors_ - begin);
      for (int64_t panel = 0; panel < panels; ++panel) {
        lengths_[panel] += pack_panel(rows + panel * kLanes, centre, dim_, begin, begin + depth,
                                      panels_ + panel * depth * kLanes);
      }
      Prefetcher<T> prefetcher{{upcoming, ahead, begin * kLanes}, share};
      for (int64_t column = 0; column < columns_; column += run) {
        for (int64_t panel = 0; panel < panels; ++panel) {
          multiply_panel(panels_ + panel * depth * kLanes, prototypes + column * stride + begin,
                         std::min(run, columns_ - column), stride, depth, prefetcher,
                         products(panel) + column);
        }
      }
    }
  }

  Floats* products(int64_t panel) const { return products_ + panel * columns_; }
  Floats lengths(int64_t panel) const { return lengths_[panel]; }  // of the centred rows, squared

 private:
  static constexpr int64_t kCachedBytes = 512 * 1024, kRunBytes = 64 * 1024, kMaxPanels = 8;

  const int64_t dim_, columns_;
  const int64_t vectors_, depth_;  // in a row, and in one pass
  const int64_t group_;            // panels
  Buffer<Floats> panels_, products_;
  Floats lengths_[kMaxPanels];
};
