target_sources(moeq_internal PRIVATE
  activations.cpp
  calibration.cpp
  hadamard.cpp
  quantized_matrix.cpp
  recipe.cpp
  rounding.cpp
)
