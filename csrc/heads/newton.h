// Penalised softmax regression on a Gram matrix, by Newton's method with conjugate gradients.
//
// A way's weights are a mix of the supports. The Gram matrix is of centred rows with one constant
// feature, so the mean of a mix stands for the bias, and only the rest of it is penalised.

template <class R>
class SoftmaxRegression {
 public:
  explicit SoftmaxRegression(Capacity most)
      : ways_(most.ways), memory_(kArrays * ways_ + 1, most.supports) {}

  // Sets up a problem, with zeros in `mixes()`. `gram` has zeros past its last column.
  void define(Matrix<R> gram, const int64_t* labels, int64_t supports, R penalty) {
    gram_ = gram, supports_ = supports, penalty_ = penalty;
    stride_ = round_up(supports, kPack<R>), size_ = ways_ * stride_;
    R* next = memory_.data;
    for (Weights* each : {&solution_, &step_, &residual_, &direction_}) {
      *each = {next, next + size_}, next += 2 * size_;
    }
    for (R** each : {&targets_, &probabilities_, &gradients_, &scratch_, &present_}) {
      *each = next, next += size_;
    }
    std::fill_n(solution_.mix, size_, R{}), std::fill_n(targets_, size_, R{});
    for (int64_t i = 0; i < supports; ++i) targets_[labels[i] * stride_ + i] = 1;
    for (int64_t i = 0; i < stride_; ++i) present_[i] = i < supports;
  }

  Matrix<R> mixes() const { return {solution_.mix, stride_}; }  // [ways, supports]

  // The mean probability of the wrong ways.
  R mean_error() const { return -dot(gradients_, targets_, size_) / supports_; }

  // Improves `mixes()` until the weights are within `tolerance` of the optimum, as a share of their
  // length, or until rounding stops it. Returns a bound on their distance from it, or infinity.
  R minimise(R tolerance, R noise) {
    constexpr int kMostSteps = 100;
    apply_gram(solution_);
    std::fill_n(step_.logits, size_, R{});
    differentiate(0);
    R gradient = 0;
    for (R last = kInfinity, steps = 0; steps < kMostSteps; last = gradient, ++steps) {
      find_residual();
      // Squared lengths. The objective curves by at least the penalty.
      gradient = std::abs(inner(residual_)) + noise * dot(residual_.mix, residual_.mix, size_);
      const R goal = tolerance * tolerance * penalty_ * penalty_ * inner(solution_);
      const bool is_stalled = gradient > last / 2 && gradient < 1e4f * goal;
      if (!(gradient > goal) || is_stalled) break;
      solve_for_step(std::max(kForcing * gradient, goal / 4));
      const R length = search_line();
      if (!length) break;
      add_row(step_.mix, 2 * size_, length, solution_.mix);
    }
    // A bias has no penalty, so the bound holds only near the optimum.
    const R distance = std::sqrt(gradient) / penalty_;
    return distance <= R(1e-3) * std::sqrt(inner(solution_)) ? distance : kInfinity;
  }

 private:
  // Weights as mixes [ways, supports] and, straight after them, as the supports' logits.
  struct Weights {
    R *mix, *logits;
  };
  static constexpr int kArrays = 12;
  static constexpr R kForcing = 0.01;  // on the squared residual of a step's linear system

  R inner(Weights weights) const { return dot(weights.mix, weights.logits, size_); }

  void apply_gram(Weights weights) const {
    multiply<R>({weights.mix, stride_, 1}, gram_, {weights.logits, stride_}, ways_, supports_,
                supports_);
  }

  // to += the penalty's gradient at `mix`.
  FASTPROTO_INLINE void add_penalty(const R* mix, R* to) const {
    const int64_t stride = stride_;
    const R *present = present_, penalty = penalty_, share = R{1} / supports_;
    for (const R* end = mix + size_; mix < end; mix += stride, to += stride) {
      const R mean = dot(mix, present, stride) * share;
      for (int64_t at = 0; at < stride; at += kPack<R>) {
        pack_at(to + at) += penalty * (pack_at(mix + at) - mean * pack_at(present + at));
      }
    }
  }

  // The probabilities, and the loss's gradient in the logits, at `length` times the step.
  FASTPROTO_OUTLINE void differentiate(R length) {
    const int64_t stride = stride_, size = size_;
    R *probabilities = probabilities_, *gradients = gradients_, *targets = targets_;
    for (int64_t first = 0; first < stride; first += kPack<R>) {
      Pack<R> top = filled(-R{kInfinity}), mass = {}, wrong = {};
      for (int64_t at = first; at < size; at += stride) {
        const Pack<R> logit = pack_at(solution_.logits + at) + length * pack_at(step_.logits + at);
        top = max(top, pack_at(probabilities + at) = logit);
      }
      for (int64_t at = first; at < size; at += stride) {
        const Pack<R> odds = exp_nonpositive(pack_at(probabilities + at) - top);
        mass += pack_at(probabilities + at) = odds, wrong += odds * (1 - pack_at(targets + at));
      }
      // Summing the wrong ways keeps the digits that 1 - p would lose.
      const Pack<R> share = pack_at(present_ + first) / mass;
      for (int64_t at = first; at < size; at += stride) {
        const Pack<R> probability = pack_at(probabilities + at) *= share;
        pack_at(gradients + at) = pack_at(targets + at) > 0 ? -wrong * share : probability;
      }
    }
  }

  // Minus the objective's gradient.
  void find_residual() {
    std::copy_n(gradients_, size_, residual_.mix);
    add_penalty(solution_.mix, residual_.mix);
    scale_row(residual_.mix, size_, R{-1});
    apply_gram(residual_);
  }

  // out = the Hessian times the direction, as a mix.
  FASTPROTO_INLINE void apply_hessian(R* out) const {
    const int64_t stride = stride_, size = size_;
    const R *logits = direction_.logits, *probabilities = probabilities_;
    for (int64_t first = 0; first < stride; first += kPack<R>) {
      Pack<R> own = {}, shift = {};  // the expected logit is their sum
      for (int64_t at = first; at < size; at += stride) {
        own += pack_at(targets_ + at) * pack_at(logits + at);
        shift += pack_at(gradients_ + at) * pack_at(logits + at);
      }
      for (int64_t at = first; at < size; at += stride) {
        pack_at(out + at) = pack_at(probabilities + at) * (pack_at(logits + at) - own - shift);
      }
    }
    add_penalty(direction_.mix, out);
  }

  // Conjugate gradients, until the squared residual is `enough`.
  FASTPROTO_OUTLINE void solve_for_step(R enough) {
    const int64_t size = size_;
    R *direction = direction_.mix, *residual = residual_.mix, left = inner(residual_);
    std::fill_n(step_.mix, 2 * size, R{});
    std::copy_n(residual, 2 * size, direction);
    for (int64_t iteration = 0; iteration < size; ++iteration) {
      apply_hessian(scratch_);
      const R length = left / dot(scratch_, direction_.logits, size);
      if (!(length > 0)) return;
      add_row(direction, 2 * size, length, step_.mix);
      add_row(scratch_, size, -length, residual);
      apply_gram(residual_);
      const R before = std::exchange(left, inner(residual_)), kept = left / before;
      if (!(left > enough)) return;
      for (int64_t at = 0; at < 2 * size; at += kPack<R>) {
        pack_at(direction + at) = pack_at(residual + at) + kept * pack_at(direction + at);
      }
    }
  }

  // Returns a multiple of the step at which the objective is nearly level, or else 0, and
  // differentiates there. On separable rows it is over 1, as Newton adds only 1 to their margins.
  R search_line() {
    constexpr int kMostTrials = 30;
    std::fill_n(scratch_, size_, R{});
    add_penalty(step_.mix, scratch_);
    const R curvature = dot(scratch_, step_.logits, size_);
    const R penalty_slope = dot(scratch_, solution_.logits, size_);
    const R start = penalty_slope + dot(gradients_, step_.logits, size_);
    // Where a way's probabilities have all but vanished, Newton's step is far too long.
    const R size = std::sqrt(dot(step_.logits, step_.logits, size_) / size_);
    R length = std::min<R>(1, 10 / size), low = 0, high = 0;
    for (int trial = 0; trial < kMostTrials && start < 0; ++trial) {
      differentiate(length);
      const R slope = penalty_slope + length * curvature + dot(gradients_, step_.logits, size_);
      if (std::abs(slope) <= -start / 5) return length;
      (slope < 0 ? low : high) = length;
      length = high ? (low + high) / 2 : 2 * length;
    }
    differentiate(0);
    return 0;
  }

  const int64_t ways_;
  OwnedMatrix<R> memory_;
  Matrix<R> gram_{};
  int64_t supports_ = 0, stride_ = 0, size_ = 0;
  R penalty_ = 0;
  // All are [ways, stride], with zeros past the last support.
  Weights solution_{}, step_{}, residual_{}, direction_{};
  R *targets_ = nullptr, *probabilities_ = nullptr, *gradients_ = nullptr, *scratch_ = nullptr;
  R* present_ = nullptr;  // [stride], 1 for a support
};
