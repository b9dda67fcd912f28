// Products on Intel's matrix registers (AMX), each of which holds 16 lines of 16 words.
//
// The instructions are written out, so that one build serves AVX-512 with and without them.
#pragma once

#include "multiply.h"

namespace linear {

// Older compilers come with assemblers that lack the instructions.
#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
constexpr bool kHasAmx = true;
constexpr int kAmxTall = 32;

// Registers 0 to 3 hold a block of 32 x 32 sums, 4 and 5 its rows, and 6 and 7 its classes.
template <bool Bytes>
INLINE void amx_block(const int32_t* rows, const int32_t* classes, int64_t depth) {
  asm volatile("tilezero %%tmm0\n\ttilezero %%tmm1\n\ttilezero %%tmm2\n\ttilezero %%tmm3" ::);
#define AMX_STEP(product)                                                                    \
  asm volatile("tileloadd (%0,%4), %%tmm4\n\ttileloaddt1 (%2,%5), %%tmm6\n\t" product        \
               " %%tmm6, %%tmm4, %%tmm0\n\ttileloaddt1 (%3,%5), %%tmm7\n\t" product          \
               " %%tmm7, %%tmm4, %%tmm1\n\ttileloadd (%1,%4), %%tmm5\n\t" product            \
               " %%tmm6, %%tmm5, %%tmm2\n\t" product " %%tmm7, %%tmm5, %%tmm3"               \
               :                                                                             \
               : "r"(rows + d), "r"(rows + 16 * depth + d), "r"(classes + 16 * d),           \
                 "r"(classes + 16 * (depth + d)), "r"(4 * depth), "r"(int64_t(kVectorBytes)) \
               : "memory")
  for (int64_t d = 0; d < depth; d += 16)
    if constexpr (Bytes)
      AMX_STEP("tdpbsud");  // The bytes of the rows are signed, and those of the classes are not.
    else
      AMX_STEP("tdpbf16ps");
#undef AMX_STEP
}

// Multiplies 32 rows by `count` classes, and calls finish(j, sums) for each 32 classes from j on.
// The sums are int32_t for words of four bytes, and float for words of two bfloat16. A row has
// `depth` words, a multiple of 16, and each 16 classes have a vector for each of them.
template <class Sum, class Finish>
INLINE void amx_multiply(const int32_t* rows, const int32_t* classes, int64_t depth, int count,
                         Finish finish) {
  constexpr bool bytes = std::is_integral_v<Sum>;
  static constexpr struct alignas(64) {
    uint8_t palette[16] = {1};
    uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  asm volatile("ldtilecfg %0" ::"m"(shapes));
  Vec<Sum> sums[kAmxTall][2];
  amx_block<bytes>(rows, classes, depth);
  for (int j = 0; j < count; j += 32) {
    asm volatile(
        "tilestored %%tmm0, (%0,%1)\n\ttilestored %%tmm1, 64(%0,%1)\n\t"
        "tilestored %%tmm2, 2048(%0,%1)\n\ttilestored %%tmm3, 2112(%0,%1)"
        :
        : "r"(sums), "r"(int64_t(sizeof sums[0]))
        : "memory");
    // The next block is multiplied while the vector units finish this one.
    if (j + 32 < count) amx_block<bytes>(rows, classes + (j + 32) * depth, depth);
    finish(j, sums);
  }
  asm volatile("tilerelease");
}
#else
constexpr bool kHasAmx = false;
constexpr int kAmxTall = kTall;

template <class Sum, class Finish>
INLINE void amx_multiply(const int32_t*, const int32_t*, int64_t, int, Finish) {}
#endif

}  // namespace linear
