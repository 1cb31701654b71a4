// One thread's memory, in which a head's rule leaves the queries' logits.

struct Workspace {
  Workspace(const ScoreJob& job, const OpenSet& open, Interruption& interruption)
      : ways(job.ways),
        dim(job.table.dim),
        episode(job, open),
        products(job, episode),
        view(job, episode, products),
        centroids(view),
        softmax(job.ways, interruption) {}

  void start_shot(int64_t shot) {
    view.take(episode.rows_at(shot));
    for (PackMatrix* matrix : {&logits, &weights}) matrix->resize(ways, vectors_in(view.all.end));
  }

  // Centres all the rows on their mean and normalises them. The queries' mean is zero already.
  void centre_and_normalise() {
    view.shift(view.all, -float(view.supports.size()) / view.all.size(), 0);
    view.normalise();
  }

  // Calls visit(k, v) for each class, and each vector of the first `count` rows.
  template <class Visit>
  FASTPROTO_INLINE void for_each(int64_t count, Visit visit) const {
    for (int64_t k = 0, vectors = vectors_in(count); k < ways; ++k) {
      for (int64_t v = 0; v < vectors; ++v) visit(k, v);
    }
  }

  const int64_t ways, dim;
  Episode episode;
  Products products;
  View view;
  Centroids centroids;
  Softmax softmax;
  PackMatrix logits, weights;    // [ways, rows]
  bool has_lost_digits = false;  // so that the logits are not to be trusted
};

// How a head scores one shot count. Each specialisation has the members
//   preparation(), demand()  which say how to gather an episode and multiply its rows, and
//   run()                    which leaves the queries' logits in the workspace.
template <class Head>
class Rule;

// What most rules leave as it is.
template <class Head>
class RuleBase {
 public:
  RuleBase(const Head& head, Workspace& work) : head(head), work(work) {}

  void start_episode() {}
  // Of the queries in vector v: minus the largest logit.
  Floats novelty(int64_t v) const {
    Floats top = work.logits[0][v];
    for (int64_t k = 1; k < work.ways; ++k) top = max(work.logits[k][v], top);
    return -top;
  }

 protected:
  const Head head;
  Workspace& work;
};
