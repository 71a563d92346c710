// What other programs make of a compressed-tensors export. docs/exports.md has the same as a table.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/scheme.hpp"
#include "model/shape.hpp"

namespace moeq {

struct ExportedMatrix {
  std::string module;
  Scheme scheme;
  int64_t rows;
  int64_t columns;
};

// Without its draft layers, which an engine loads only on request.
struct ExportedModel {
  std::map<int, std::vector<ExportedMatrix>> experts;  // By layer: each expert's three in turn.
  std::vector<ExportedMatrix> linears;                 // Float ones too.
  std::string dtype;                                   // As config.json has it.
};

// The first of each kind of thing that keeps vLLM 0.36 from running it on an NVIDIA GPU.
std::set<std::string> obstacles_for_vllm(const ExportedModel& model);

// Whether transformers could load it without an error, but with other experts than these.
bool would_mislead_transformers(const ExportedModel& model, const Family& family);

}  // namespace moeq
