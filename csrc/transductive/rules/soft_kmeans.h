template <>
class Rule<SoftKMeans> : public RuleBase<SoftKMeans> {
 public:
  using RuleBase::RuleBase;

  Preparation preparation() const { return {false, true}; }
  Demand demand() const { return {1, double(head.steps)}; }

  void run() {
    work.centre_and_normalise();
    work.centroids.start(work.view.queries);
    work.centroids.closeness(head.tau, work.logits);
    for (int64_t step = 0; step < head.steps; ++step) {
      work.softmax(work.logits, work.view.queries.end, work.weights);
      work.centroids.pool(work.weights);
      work.centroids.closeness(head.tau, work.logits);
    }
  }
};
