// Tensor-core products. instructions/fragments.py works out where each element lies.
//
// The ISA leaves the order and the rounding of the sums open. Here one instruction's terms are
// added in double, and rounded once to the accumulator's type.
#pragma once

#include "support.cuh"

constexpr u32 LARGEST_OPERAND = 1024, LARGEST_RESULT = 256, COLUMNS_AT_ONCE = 8;

INLINE float from_half(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

INLINE u32 to_half(double value) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

INLINE double rare_element(u32 type, const u32* word, u32 bits, bool exact) {
  if (type == F64) return *(const double*)word;
  if (type == TF32) return __uint_as_float(exact ? bits : bits & ~0x1fffu);
  if (type == E5M2) return from_half(bits << 8);
  // Shifted into a half's fields, an e4m3 is 256 times too small. It has no infinity, and one NaN.
  if (type == E4M3) return 256 * from_half((bits & 0x80) << 8 | (~bits & 0x7f ? (bits & 0x7f) << 7 : 0x7fff));
  u32 spare = type == S32 ? 0 : type == S8 || type == U8 ? 24 : 28;
  return type == U4 || type == U8 ? int(bits << spare >> spare) : int(bits << spare) >> spare;
}

OUTLINE void unpack(double* values, u64 count, u32 type, const u32* words, const u32* places, bool exact) {
  auto each = [&](auto element) {
#pragma unroll 1
    for (u64 first = 0; first < count; first += 4)
#pragma unroll
      for (u64 i = 0; i < 4; ++i) values[first + i] = element((const u8*)words + places[first + i] / 8);
  };
  if (type == F16) return each([](const u8* at) { return from_half(*(const unsigned short*)at); });
  if (type == BF16) return each([](const u8* at) { return __uint_as_float(*(const unsigned short*)at << 16); });
  if (type == F32) return each([](const u8* at) { return *(const float*)at; });
#pragma unroll 1
  for (u64 i = 0; i < count; ++i)
    values[i] = rare_element(type, words + places[i] / 32, words[places[i] / 32] >> places[i] % 32, exact);
}

INLINE void pack(const Product* product, const double* sums, u64 count, u32* words, const u32* places) {
  u32 type = product->types[3];
#pragma unroll 1
  for (u64 i = 0; i < count; ++i) {
    u8* at = (u8*)words + places[i] / 8;
    if (type == F32) *(float*)at = sums[i];
    else if (type == F16) *(unsigned short*)at = to_half(sums[i]);
    else if (type == F64) *(double*)at = sums[i];
    else *(int*)at = product->saturates ? int(sums[i]) : int((long long)sums[i]);
  }
}

OUTLINE void multiply(const Launch* launch, Warp* warp) {
  const Product* product = launch->products + warp->product;
  const u32* places = product->places;
  u64 m = product->m, n = product->n, k = product->k;
  double left[LARGEST_OPERAND], right[LARGEST_OPERAND], sums[LARGEST_RESULT];
#pragma unroll 1
  for (u32 problem = 0; problem < product->problems; ++problem, places += m * k + k * n + 2 * m * n) {
    unpack(left, m * k, product->types[0], warp->operands, places, launch->exact);
    unpack(right, k * n, product->types[1], warp->operands, places + m * k, launch->exact);
    unpack(sums, m * n, product->types[2], warp->operands, places + m * k + k * n, launch->exact);
#pragma unroll 1
    for (u64 row = 0; row < m; ++row)
#pragma unroll 1
      for (u64 column = 0; column < n; column += COLUMNS_AT_ONCE)
        nh_add_products(sums + row * n + column, left + row * k, right + column, k, n);
    pack(product, sums, m * n, warp->results, places + m * k + k * n + m * n);
  }
}
