// The threads that share one reduction, laid out so that a warp reads consecutive addresses.
//
// Where a sum runs along memory, a team is a block. Where it runs ACROSS, as down a matrix's columns,
// a block holds a warp's width of teams side by side, and each warp gives one member to each team.
// The layout follows the axes alone and the team's size the length alone, so the batch changes neither.
#pragma once

#include "common.cuh"

#ifndef ACROSS
#define ACROSS false
#endif

constexpr int MAX_BLOCK = 256;

struct Teams {
  Index count, length;
};

struct Team {
  Index number, length;  // a spare team has no length, but still meets the barriers
  int member, members;
  bool leads;

  __device__ Team(Teams all) {
    number = ACROSS ? Index(blockIdx.x) * WARP + threadIdx.x % WARP : blockIdx.x;
    member = ACROSS ? threadIdx.x / WARP : threadIdx.x;
    members = ACROSS ? blockDim.x / WARP : blockDim.x;
    length = number < all.count ? all.length : 0;
    leads = number < all.count && member == 0;
  }

  template <typename Visit> __device__ void each(Visit visit) const {
#pragma unroll 2
    for (Index i = member; i < length; i += members) visit(i);
  }

  // Of one value per member. Every member gets the result.
  template <typename V, typename Combine> __device__ V combined(V value, Combine combine) const {
    __shared__ V partial[MAX_BLOCK];
    if (!ACROSS) return block_reduce(value, combine);
    if (members == 1) return value;
    __syncthreads();  // the last call's readers may not be done
    partial[threadIdx.x] = value;
    __syncthreads();
    value = partial[threadIdx.x % WARP];
#pragma unroll 1
    for (int other = 1; other < members; ++other) value = combine(value, partial[other * WARP + threadIdx.x % WARP]);
    return value;
  }

  template <typename V, typename Combine, typename Term> __device__ V reduce(Combine combine, Term term) const {
    V value = Combine::template identity<V>();
    each([&](Index i) { value = combine(value, V(term(i))); });
    return combined(value, combine);
  }

  template <typename V, typename Term> __device__ V sum(Term term) const { return reduce<V>(Sum(), term); }
};
