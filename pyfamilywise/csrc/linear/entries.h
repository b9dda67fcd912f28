// A row's list of classes with a number for each, in the order of the classes.
#pragma once

#include "logits.h"

namespace linear {

// There is room for a vector more than the entries, since `pack` writes whole ones.
template <class T>
struct Entries {
  T* values = nullptr;
  uint32_t* classes = nullptr;
  int size = 0;

  INLINE Indices<T> classes_at(int i) const {
    Indices<T> some;
    std::memcpy(&some, classes + i, sizeof some);
    return some;
  }
  // Drops the entries at or below `bound`.
  void keep_above(T bound) {
    const Entries from = *this;
    int kept = 0;
    for_vectors<T>(from.size, [&](int i, int m) INLINE_LAMBDA {
      const Vec<T> x = load(from.values + i, m);
      kept += pack(from.values + kept, from.classes + kept, x, from.classes_at(i),
                   above(x, splat(bound)) & ((1u << m) - 1));
    });
    size = kept;
  }
  // The place of class k, or -1.
  int find(uint32_t k) const {
    const uint32_t* at = std::lower_bound(classes, classes + size, k);
    return at < classes + size && *at == k ? at - classes : -1;
  }
};

template <class T>
class GrowingEntries : public Entries<T> {
 public:
  // Makes room for n entries in all.
  void reserve(int64_t n) {
    if (n + kLanes<T> <= room_) return;
    room_ = n + n / 4 + kLanes<T>;
    auto values = allocate<T>(room_);
    auto classes = allocate<uint32_t>(room_);
    std::copy_n(this->values, this->size, values.get());
    std::copy_n(this->classes, this->size, classes.get());
    this->values = values.get(), this->classes = classes.get();
    values_ = std::move(values), classes_ = std::move(classes);
  }
  void append(const Entries<T>& more) {
    reserve(int64_t(this->size) + more.size);
    std::copy_n(more.values, more.size, this->values + this->size);
    std::copy_n(more.classes, more.size, this->classes + this->size);
    this->size += more.size;
  }

 private:
  int64_t room_ = 0;
  std::unique_ptr<T[]> values_;
  std::unique_ptr<uint32_t[]> classes_;
};

// Lists the classes whose bits are set among n from `first`, and returns how many there are.
INLINE int classes_of_bits(const void* bits, int n, uint32_t first, uint32_t* classes) {
  int count = 0;
  for (int j = 0; j < n; j += 32) {
    uint32_t word;
    std::memcpy(&word, static_cast<const char*>(bits) + j / 8, sizeof word);
    if (n - j < 32) word &= (1u << (n - j)) - 1;
    if (!word) continue;
#if defined(__AVX512F__)
    for (int half = 0; half < 32; half += 16) {
      const __m512i all = (__m512i)indices_from<float>(first + j + half);
      _mm512_storeu_si512(classes + count, _mm512_maskz_compress_epi32(word >> half, all));
      count += count_bits(word >> half & 0xffff);
    }
#elif defined(__AVX2__)
    for (int byte = 0; byte < 32; byte += 8) {
      const __m256i lanes =
          _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kPackOrder[word >> byte & 0xff]));
      const Indices<float> chosen = (Indices<float>)lanes + (first + j + byte);
      std::memcpy(classes + count, &chosen, sizeof chosen);
      count += count_bits(word >> byte & 0xff);
    }
#else
    for (; word; word &= word - 1) classes[count++] = first + j + __builtin_ctz(word);
#endif
  }
  return count;
}

}  // namespace linear
