#pragma once

#include "quant/panel_sweep.hpp"

namespace moeq::cuda {

constexpr int64_t sweep_scratch_bytes(const PanelSweep& panel) {
  return int64_t{sizeof(int)} + (panel.rows * (int64_t{sizeof(Step)} + panel.columns));
}

// A Sweeper that gives the CPU's bits. It waits for the stream.
bool sweep_on_gpu(const PanelSweep& panel, std::byte* scratch, int device, void* stream);

}  // namespace moeq::cuda
