// Moving the origin to the mean of the supports, in their products.

// out [supports, columns] = `scale` times the products about the supports' mean, where the
// supports start at column `offset`. `to_mean` receives each column's product with that mean, less
// half of the mean's own.
template <class R>
FASTPROTO_OUTLINE void centre_products(Matrix<R> products, int64_t supports, int64_t offset,
                                       R scale, R* to_mean, Matrix<R> out) {
  const int64_t columns = offset + supports;
  const R share = R{1} / supports;
  multiply<R>({&share, 0, 0}, products, {to_mean, 0}, 1, supports, columns);
  const R half = std::accumulate(to_mean + offset, to_mean + columns, R{}) * share / 2;
  for (int64_t at = 0; at < columns; at += kPack<R>) pack_at(to_mean + at) -= half;
  for (int64_t i = 0; i < supports; ++i) {
    const R own = to_mean[offset + i];
    for (int64_t at = 0; at < columns; at += kPack<R>) {
      out.pack(i, at) = (products.pack(i, at) - pack_at(to_mean + at) - own) * scale;
    }
  }
}
