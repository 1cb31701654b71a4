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

// Writes vectors begin..end of kLanes centred rows as a panel [quads along the row, 4], and
// returns their squared lengths over those channels.
template <class T>
FASTPROTO_OUTLINE Floats pack_panel(const T* const* rows, const Centre<T>* centre, int64_t dim,
                                    int64_t begin, int64_t end, Floats* panel) {
  Floats squares[4] = {};
  for_each_vector(dim, begin, end, [&](int64_t number, auto reader) __attribute__((always_inline)) {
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
struct Lookahead {
  const void* const* rows;
  int64_t count;
  int64_t offset, step;  // bytes into each row, and bytes a vector
};

// A prefetch that misses the TLB holds up the multiply-adds behind it. Asking for all the pages of
// the upcoming rows at once lets their page walks overlap.
FASTPROTO_INLINE void touch_pages(const void* const* rows, int64_t count, int64_t row_bytes) {
  for (int64_t i = 0; i < count; ++i) {
    const char* row = static_cast<const char*>(rows[i]);
    for (int64_t offset = 0; offset < row_bytes; offset += 4096) __builtin_prefetch(row + offset);
    __builtin_prefetch(row + row_bytes - 1);
  }
}

// Deals a list of upcoming rows out to tiles, `share` rows each.
struct Prefetcher {
  Lookahead left;
  int64_t share;

  FASTPROTO_INLINE Lookahead next() {
    const Lookahead taken{left.rows, std::min(share, left.count), left.offset, left.step};
    left.rows += taken.count;
    left.count -= taken.count;
    return taken;
  }
};

// totals[c] += panel . prototype c, over `depth` vectors. Prototypes are `stride` vectors apart.
template <int kWidth>
FASTPROTO_INLINE void multiply_tile(const Floats* panel, const Floats* tile, int64_t stride,
                                    int64_t depth, Lookahead ahead, Floats* totals) {
  Floats sums[kWidth][4] = {};
  const Floats* end = tile + depth;
  do {
    for (int64_t i = 0; i < ahead.count; ++i)
      __builtin_prefetch(static_cast<const char*>(ahead.rows[i]) + ahead.offset);
    ahead.offset += ahead.step;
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
template <int kWidth = kTileWidth>
FASTPROTO_OUTLINE void multiply_panel(const Floats* panel, const Floats* prototypes, int64_t count,
                                      int64_t stride, int64_t depth, Prefetcher& prefetcher,
                                      Floats* totals) {
  // A tile of one has too few accumulators to hide their latency, so none is left over.
  while (count >= kWidth && (kWidth < 3 || count != kWidth + 1)) {
    multiply_tile<kWidth>(panel, prototypes, stride, depth, prefetcher.next(), totals);
    count -= kWidth, prototypes += kWidth * stride, totals += kWidth;
  }
  if constexpr (kWidth > 1) {
    if (count)
      multiply_panel<kWidth - 1>(panel, prototypes, count, stride, depth, prefetcher, totals);
  }
}
