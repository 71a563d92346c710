// The library is built for its target's baseline; anything more is chosen at run time.
#pragma once

// Builds a function twice, for the baseline and for AVX2. Both give the same bits, since the
// compiler may neither fuse nor reorder float operations. The function must not throw.
#if defined(__x86_64__) && !defined(__clang__)
#define MOEQ_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define MOEQ_VECTORIZED
#endif
