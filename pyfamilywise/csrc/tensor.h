// Views of torch's memory. Kernels work on contiguous blocks of their compute type T (float or
// double); a row of another dtype or stride passes through a scratch block that stays in cache.
#pragma once

#include <memory>

#include "simd.h"

constexpr int kBlock = 2048;

enum class Dtype { kFloat64, kFloat32, kBfloat16, kFloat16 };

struct Bfloat16 {
  uint16_t bits;
  explicit Bfloat16(float x) {
    const uint32_t wide = bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;
  explicit Float16(float x) {
    const float size = std::fabs(x);
    const uint32_t wide = bit_cast<uint32_t>(size);
    const uint32_t normal = (wide - (112u << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    const uint32_t subnormal =
        bit_cast<uint32_t>(size + 0.5f) & 0x7ff;  // One unit of 0.5f is 2^-24.
    const uint32_t finite = size < 0x1p-14f ? subnormal : std::min(normal, 0x7c00u);
    bits = (x != x ? 0x7e00 : finite) | (bit_cast<uint32_t>(x) >> 16 & 0x8000);
  }
  operator float() const {
    const uint32_t size = bits & 0x7fffu;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    const uint32_t wide = size < 0x400 ? bit_cast<uint32_t>(float(int(size)) * 0x1p-24f) : normal;
    return bit_cast<float>(wide | (bits & 0x8000u) << 16);
  }
};

template <class From, class To>
INLINE void convert(const From* __restrict from, int64_t from_stride, To* __restrict to,
                    int64_t to_stride, int n) {
  int i = 0;
  if (from_stride == 1 && to_stride == 1) {
#if defined(__F16C__)
    if constexpr (std::is_same_v<From, Float16> && kIsFloat<To>)
      for (; i + 8 <= n; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(from + i))));
    if constexpr (kIsFloat<From> && std::is_same_v<To, Float16>)
      for (; i + 8 <= n; i += 8)
        _mm_storeu_si128((__m128i*)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
#endif
    for (; i < n; ++i) to[i] = To(from[i]);
  } else {
    for (; i < n; ++i) to[i * to_stride] = To(from[i * from_stride]);
  }
}

// Evenly spaced elements of a tensor: the classes of a row, or one class of many rows.
struct Line {
  void* base;
  Dtype dtype;
  int64_t offset, stride;

  template <class Body>
  INLINE auto visit(int64_t begin, Body body) const {
    const int64_t at = offset + begin * stride;
    if (dtype == Dtype::kFloat32) return body(static_cast<float*>(base) + at);
    if (dtype == Dtype::kBfloat16) return body(static_cast<Bfloat16*>(base) + at);
    if (dtype == Dtype::kFloat16) return body(static_cast<Float16*>(base) + at);
    return body(static_cast<double*>(base) + at);
  }

  // Where elements from `begin` on are worked on: in place if possible, or else in `scratch`.
  template <class T>
  INLINE T* place(int64_t begin, T* scratch) const {
    const bool direct = stride == 1 && dtype == (kIsFloat<T> ? Dtype::kFloat32 : Dtype::kFloat64);
    return direct ? static_cast<T*>(base) + offset + begin : scratch;
  }
  template <class T>
  void copy(int64_t begin, int n, T* to) const {
    visit(begin, [&](auto* from) { convert(from, stride, to, 1, n); });
  }
  template <class T>
  INLINE const T* read(int64_t begin, int n, T* scratch) const {
    T* block = place(begin, scratch);
    if (block == scratch) copy(begin, n, scratch);
    return block;
  }
  // Writes a block unless it already lies in place.
  template <class T>
  void write(int64_t begin, int n, const T* block) const {
    if (block != place<T>(begin, nullptr))
      visit(begin, [&](auto* to) { convert(block, 1, to, stride, n); });
  }
  INLINE double get(int64_t i) const {
    return visit(i, [](auto* at) INLINE_LAMBDA { return double(*at); });
  }
  template <class T>
  INLINE void set(int64_t i, T value) const {
    visit(i, [&](auto* at) INLINE_LAMBDA { *at = std::remove_pointer_t<decltype(at)>(value); });
  }
  // Needs stride 1.
  void zero(int64_t begin, int64_t end) const {
    visit(begin,
          [&](auto* at) { std::memset(static_cast<void*>(at), 0, (end - begin) * sizeof *at); });
  }
};

// A tensor of shape (outer, classes, inner), whose rows are numbered over (outer, inner).
// A matrix is (1, classes, rows).
struct Tensor {
  void* base = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t outer = 0, classes = 0, inner = 0, outer_stride = 0, class_stride = 0, inner_stride = 0;

  explicit operator bool() const { return base; }
  INLINE int64_t offset(int64_t row) const {
    return row < inner ? row * inner_stride
                       : row / inner * outer_stride + row % inner * inner_stride;
  }
  INLINE Line row(int64_t row) const { return {base, dtype, offset(row), class_stride}; }
  // Class k of the rows from `row` to the end of its outer index.
  INLINE Line column(int64_t row, int64_t k) const {
    return {base, dtype, offset(row) + k * class_stride, inner_stride};
  }
};

// Calls body(begin, count) on each block of [begin, end).
template <class Body>
INLINE void for_blocks(int64_t begin, int64_t end, Body body) {
  for (; begin < end; begin += kBlock) body(begin, int(std::min<int64_t>(kBlock, end - begin)));
}

// Uninitialised memory: pages that are never used are never touched.
template <class T>
std::unique_ptr<T[]> allocate(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
