#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "artifact/manifest.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/locate.h"
#include "loading/options.h"
#include "media/processor.h"
#include "models/model.h"
#include "models/pooling.h"

namespace isoline::loading {

// A network that guesses the model's next tokens. It runs whole, on the leader's device.
struct DraftSource {
  graph::Graph graph;
  DType dtype;
  size_t max_positions;
};

// A checkpoint or a compiled model that has been found, checked against its config and turned into
// a graph. Its weights are still on disk.
struct ModelSource {
  // Sees the folder of a model on the hub before its weights are there, and refuses by throwing.
  using Veto = std::function<void(const checkpoint::Folder& folder)>;

  // Downloads what is missing.
  explicit ModelSource(const Options& options,
                       checkpoint::Contents contents = checkpoint::Contents::kWeights,
                       const Veto& veto = {});

  const Files& files() const { return checkpoint->files(); }

  std::optional<artifact::Manifest> compiled;
  std::shared_ptr<const checkpoint::Checkpoint> checkpoint;
  checkpoint::Catalog taken;  // What the family took, before any quantizing.
  JsonFields config;
  models::Model model;
  bool quantized_at_load = false;
  std::map<std::string, std::string> set_aside;       // Tensors, with the reason for each.
  DType dtype;                                        // --dtype, with `auto` resolved.
  std::optional<models::Pooling> pooling;             // If set, the graph ends before the head.
  std::shared_ptr<const media::Processor> processor;  // If the model has an encoder.
  std::optional<DraftSource> draft;                   // A draft model, or the model's own MTP head.

 private:
  ModelSource(const checkpoint::Folder& folder, const Options& options,
              checkpoint::Contents contents);
};

// Where to find `model`, which may be another than options.model, leaving out its weights.
checkpoint::Wanted wanted_of(const std::string& model, const Options& options);

// The matrices of the language model, and then of any encoder and any MTP head.
std::vector<graph::Weight> all_matrices(const ModelSource& source);

}  // namespace isoline::loading
