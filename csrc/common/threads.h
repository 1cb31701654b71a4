// Threads, the work they share, and their scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastproto {

// Hands out 0..count in runs, so that a slow core takes fewer of them.
class WorkQueue {
 public:
  WorkQueue(int64_t count, int threads)
      : count_(count), run_(std::max<int64_t>(1, count / (threads * int64_t{16}))) {}

  bool take(int64_t& begin, int64_t& end) {
    begin = next_.fetch_add(run_, std::memory_order_relaxed);
    end = std::min(begin + run_, count_);
    return begin < count_;
  }

 private:
  const int64_t count_, run_;
  std::atomic<int64_t> next_{0};
};

// Calls worker(queue) on each thread, and rethrows what any of them throws.
template <class Worker>
void share_work(int64_t count, int threads, Worker worker) {
  WorkQueue queue(count, threads);
  if (threads == 1 || count <= 1) return worker(queue);
  std::exception_ptr failure;
  std::mutex failure_lock;
  auto guarded = [&] {
    try {
      worker(queue);
    } catch (...) {
      std::lock_guard<std::mutex> hold(failure_lock);
      failure = std::current_exception();
    }
  };
#ifdef _OPENMP
  // This is torch's own pool. A smaller team would make libgomp end the spare threads.
#pragma omp parallel num_threads(threads)
  guarded();
#else
  std::vector<std::thread> helpers;
  for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) helpers.emplace_back(guarded);
  guarded();
  for (std::thread& helper : helpers) helper.join();
#endif
  if (failure) std::rethrow_exception(failure);
}

// Lets Ctrl-C end a long piece of work on every thread. Only the calling thread has a `poll`.
class Interruption {
 public:
  Interruption(std::atomic<bool>& stop, void (*poll)()) : stop_(stop), poll_(poll) {}

  // Whether to give up, after so much more work. The poll's own exception passes through.
  bool after(int64_t work) {
    if (poll_ && (done_ += work) > (1 << 20)) {
      done_ = 0;
      try {
        poll_();
      } catch (...) {
        stop_ = true;
        throw;
      }
    }
    return stop_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<bool>& stop_;
  void (*const poll_)();
  int64_t done_ = 0;
};

// Uninitialised memory on a cache-line boundary. A large buffer asks for huge pages, which spare
// it most page faults and TLB misses.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : alignment_{count * sizeof(T) < 2 * kHugePage ? 64 : kHugePage},
        data_(static_cast<T*>(::operator new(count * sizeof(T), alignment_))) {
#ifdef __linux__
    if (size_t(alignment_) == kHugePage) madvise(data_, count * sizeof(T), MADV_HUGEPAGE);
#endif
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, alignment_); }

  operator T*() const { return data_; }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  const std::align_val_t alignment_;
  T* const data_;
};

}  // namespace fastproto
