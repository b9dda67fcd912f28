// The block of a matrix product that fits in the registers, in each format.
#pragma once

#include "layer.h"

namespace linear {

// A block is kTall rows by kWide vectors.
constexpr int kTall = 6, kWide = kVectorBytes == 64 ? 4 : 2;
template <class T>
constexpr int kStrip = kWide * kLanes<T>;

// A format multiplies vectors of words, each of which holds one or more features.
template <class T>
struct Floats {
  using Word = T;
  static INLINE void add(Vec<T>& sum, Vec<T> a, Vec<T> b) { sum += a * b; }
};

#if defined(__AVX512F__)
// The two VNNI instructions are written out, so that one build serves AVX-512 with and without
// them.
inline Precision narrowest() { return __builtin_cpu_supports("avx512vnni") ? kInt8 : kInt16; }

struct Pairs {
  using Word = int32_t;
  static INLINE void add(Vec<Word>& sum, Vec<Word> a, Vec<Word> b) {
    sum += (Vec<Word>)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  }
};
struct VnniPairs {
  using Word = int32_t;
  static INLINE void add(Vec<Word>& sum, Vec<Word> a, Vec<Word> b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};
struct VnniQuads {  // The bytes of `a` are signed, and those of `b` are not.
  using Word = int32_t;
  static INLINE void add(Vec<Word>& sum, Vec<Word> a, Vec<Word> b) {
    asm("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};
template <class Body>
INLINE void with_integers(Precision precision, Body body) {
  if (precision == kInt8) return body(VnniQuads{});
  narrowest() == kInt8 ? body(VnniPairs{}) : body(Pairs{});
}
#elif defined(__AVX2__)
inline Precision narrowest() { return kInt16; }

struct Pairs {
  using Word = int32_t;
  static INLINE void add(Vec<Word>& sum, Vec<Word> a, Vec<Word> b) {
    // Written out, because a compiler that reorders the sums runs out of registers.
    Vec<Word> product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
  }
};
template <class Body>
INLINE void with_integers(Precision, Body body) {
  body(Pairs{});
}
#else
inline Precision narrowest() { return kExact; }

template <class Body>
INLINE void with_integers(Precision, Body) {}
#endif

template <class Word>
struct Operands {
  const Word* a[kTall];  // Word d of row r is a[r][d * a_step].
  int64_t a_step;
  const Word* b;  // The kWide vectors for word d start at b + d * b_step.
  int64_t b_step, depth;
};

// Calls finish(r, v, start[r] + product) for each row r and vector v of the block.
template <class Format, class Word = typename Format::Word, class Finish>
INLINE void multiply(const Operands<Word>& x, const Word* start, Finish finish) {
  Vec<Word> sums[kTall][kWide];
#pragma GCC unroll 24
  for (int i = 0; i < kTall * kWide; ++i)
    sums[i / kWide][i % kWide] = splat<Word>(start ? start[i / kWide] : 0);
  const Word* b = x.b;
  int64_t at = 0, left = x.depth;
  do {
    Vec<Word> columns[kWide];
#pragma GCC unroll 4
    for (int v = 0; v < kWide; ++v) std::memcpy(&columns[v], b + v * kLanes<Word>, kVectorBytes);
#pragma GCC unroll 6
    for (int r = 0; r < kTall; ++r) {
      const Vec<Word> a = splat(x.a[r][at]);
#pragma GCC unroll 4
      for (int v = 0; v < kWide; ++v) Format::add(sums[r][v], a, columns[v]);
    }
    at += x.a_step, b += x.b_step;
  } while (--left);
#pragma GCC unroll 24
  for (int i = 0; i < kTall * kWide; ++i) finish(i / kWide, i % kWide, sums[i / kWide][i % kWide]);
}

// Uninitialised memory in which no vector straddles two cache lines.
template <class T>
class Aligned {
 public:
  explicit Aligned(int64_t count = 0) : memory_(allocate<char>(count * sizeof(T) + 63)) {}
  T* get() const { return reinterpret_cast<T*>((uintptr_t(memory_.get()) + 63) / 64 * 64); }
  T& operator[](int64_t i) const { return get()[i]; }

 private:
  std::unique_ptr<char[]> memory_;
};

constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

}  // namespace linear
