#pragma once

namespace moeq::cpu {

// The sum of term(i) for i below kCount, in a fixed order that vectorizes.
template <int kCount, class Term>
float lane_sum(const Term& term) {
  constexpr int kLanes = 8;
  static_assert(kCount % kLanes == 0);
  using Eight = float __attribute__((vector_size(4 * kLanes)));
  using Four = float __attribute__((vector_size(2 * kLanes)));
  Eight terms[kCount / kLanes];
  auto* each = reinterpret_cast<float*>(terms);
  for (int i = 0; i < kCount; ++i) each[i] = term(i);
  Eight sum = terms[0];
  for (int i = 1; i < kCount / kLanes; ++i) sum += terms[i];
  const Four half =
      __builtin_shufflevector(sum, sum, 0, 1, 2, 3) + __builtin_shufflevector(sum, sum, 4, 5, 6, 7);
  return (half[0] + half[2]) + (half[1] + half[3]);
}

}  // namespace moeq::cpu
