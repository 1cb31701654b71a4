// A matrix of features as the kernels see it, its classes, and the element types that it can hold.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fastproto {

enum class Dtype { float32, float64, float16, bfloat16 };

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// [rows, dim] with adjacent channels. The caller keeps the memory alive.
struct Table {
  const void* data;
  Dtype dtype;
  int64_t rows, dim;
  int64_t stride;  // elements from one row to the next

  template <class T>
  const T* row(int64_t index) const {
    return static_cast<const T*>(data) + index * stride;
  }
};

struct Classes {
  const int64_t* members;  // row numbers, class after class; null stands for 0, 1, 2, ...
  const int64_t* starts;   // [count] where each class begins in `members`
  const int64_t* sizes;    // [count]
  int64_t count;

  int64_t row(int64_t number, int64_t place) const {
    return members ? members[starts[number] + place] : starts[number] + place;
  }
  int64_t largest_deck() const { return std::max(count, *std::max_element(sizes, sizes + count)); }
};

// Calls visit(T{}) with the C++ type of `dtype`.
template <class Visit>
auto with_element_type(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::float64:
      return visit(double{});
    case Dtype::float16:
      return visit(Half{});
    case Dtype::bfloat16:
      return visit(BFloat{});
    default:
      return visit(float{});
  }
}

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

}  // namespace fastproto
