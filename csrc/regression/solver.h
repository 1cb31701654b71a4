// Nonlinear conjugate gradients, with a line search that takes no product with the rows.

class Solver {
 public:
  Solver(const RegressionJob& job, int threads)
      : job_(job),
        problem_(job, threads),
        preconditioner_(problem_),
        weights_(job.ways, job.dim + 1),
        gradients_{{job.ways, job.dim + 1}, {job.ways, job.dim + 1}},
        step_(job.ways, job.dim + 1),
        direction_(job.ways, job.dim + 1),
        mean_(1, job.dim + 1) {}

  bool solve(int64_t episode, Interruption& interrupted) {
    const int64_t terms = job_.dim + 1;
    float* weights = job_.weights + episode * job_.ways * terms;
    problem_.load_episode(episode);
    for (int64_t way = 0; way < job_.ways; ++way)
      std::copy_n(weights + way * terms, terms, weights_[way]);
    problem_.aim(weights_), problem_.try_step(1);
    const bool has_converged = descend(interrupted);
    for (int64_t way = 0; way < job_.ways; ++way)
      std::copy_n(weights_[way], terms, weights + way * terms);
    return has_converged;
  }

 private:
  bool descend(Interruption& interrupted) {
    const int64_t all = job_.ways * weights_.width;
    double size = 1, drift = 1;  // drift: how far the logits went since the last refresh
    std::fill_n(direction_[0], all, 0.0f);
    for (int64_t iteration = 0; iteration < job_.iterations; ++iteration) {
      if (interrupted.after(job_.count * all)) break;
      if (drift > 0.5) preconditioner_.refresh(), drift = 0;
      Matrix &gradient = gradients_[iteration % 2], &earlier = gradients_[1 - iteration % 2];
      problem_.find_gradient(gradient);
      for (int64_t way = 0; way < job_.ways; ++way)
        add_scaled(gradient[way], job_.penalty, weights_[way], job_.dim);
      centre_classes(gradient, mean_), preconditioner_.apply(gradient, step_),
          centre_classes(step_, mean_);

      const double earlier_size = std::exchange(size, inner(step_, gradient)),
                   mass = preconditioner_.mass();
      if (iteration || !(size > 0)) {
        const double squared = job_.tolerance * job_.tolerance;
        const double enough = squared * preconditioner_.energy(weights_);
        const double wanted =
            std::clamp(4 * squared * penalised(weights_, weights_), 1e-4 * enough, enough);
        if (!(size > std::max(wanted, 0x1p-40 * mass))) return 0 <= size && size <= enough;
      }
      double keep = iteration ? std::max(0.0, (size - inner(step_, earlier)) / earlier_size) : 0;
      const double along = inner(direction_, gradient);
      if (keep * along >= size) keep = 0;  // or it would go uphill
      float *direction = direction_[0], *step = step_[0], kept = keep;
      for (int64_t i = 0; i < all; ++i) direction[i] = kept * direction[i] - step[i];

      const auto [length, curvature] = search(keep * along - size);
      add_scaled(weights_[0], length, direction, all);
      drift += length * std::sqrt(curvature / mass);
    }
    return false;
  }

  // The step that takes most of the slope away, and the loss's curvature there.
  std::pair<float, double> search(double first_slope) {
    const double fixed_slope = penalised(direction_, weights_),
                 fixed_curvature = penalised(direction_, direction_);
    Derivatives at{first_slope, problem_.aim(direction_)};
    double length = 0, low = 0, high = kInfinity;
    for (int trial = 0; trial < 60; ++trial) {
      double newton = length - at.slope / (at.curvature + fixed_curvature);
      if (high == kInfinity && trial >= 2) newton = std::max(newton, 2 * length);
      const bool is_inside = low < newton && newton < high && (trial < 6 || high == kInfinity);
      length = float(is_inside ? newton : high < kInfinity ? (low + high) / 2 : 2 * low + 1);
      at = problem_.try_step(length);
      at.slope += fixed_slope + length * fixed_curvature;
      if (std::abs(at.slope) <= 0.1 * std::abs(first_slope)) break;
      (at.slope < 0 ? low : high) = length;
    }
    return {length, at.curvature};
  }

  double inner(const Matrix& a, const Matrix& b) const {
    double sum = 0;
    for (int64_t way = 0; way < job_.ways; ++way) sum += dot(a[way], b[way], a.width);
    return sum;
  }

  // The penalty's bilinear form, which leaves out the bias.
  double penalised(const Matrix& a, const Matrix& b) const {
    double sum = 0;
    for (int64_t way = 0; way < job_.ways; ++way) {
      const float *x = a[way], *y = b[way];
      float part = 0;
#pragma omp simd reduction(+ : part)
      for (int64_t j = 0; j < job_.dim; ++j) part += x[j] * y[j];
      sum += part;
    }
    return job_.penalty * sum;
  }

  const RegressionJob& job_;
  Problem problem_;
  Preconditioner preconditioner_;
  Matrix weights_, gradients_[2], step_, direction_, mean_;
};

// Threads take episodes if there are enough, and otherwise share each one's rows.
inline bool solve(const RegressionJob& job, int threads) {
  const bool by_episode = job.episodes >= 4 * threads || job.episodes % threads == 0;
  std::atomic<bool> have_converged{true}, stop{false};
  const auto caller = std::this_thread::get_id();
  share_work(job.episodes, by_episode ? threads : 1, [&](WorkQueue& queue) {
    Interruption interrupted(stop, std::this_thread::get_id() == caller ? job.poll : nullptr);
    Solver solver(job, by_episode ? 1 : threads);
    for (int64_t episode, end; queue.take(episode, end);) {
      for (; episode < end; ++episode) {
        if (!solver.solve(episode, interrupted)) have_converged = false;
      }
    }
  });
  return have_converged;
}
