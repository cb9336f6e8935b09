#pragma once

#include "artifact/manifest.h"
#include "base/mapped_file.h"
#include "base/thread_pool.h"
#include "checkpoint/weight_store.h"

namespace isoline::artifact {

// A compiled model whose files have been held to its manifest.
class CompiledModel {
 public:
  // Throws Damage. With kHeaders the weights are neither checked nor needed.
  CompiledModel(std::filesystem::path folder, Manifest manifest, checkpoint::Contents contents,
                ThreadPool& pool);

  const Manifest& manifest() const { return manifest_; }
  // See checkpoint::Packing for `in_place`.
  checkpoint::Catalog catalog(bool in_place) const;

 private:
  class Reader;

  std::filesystem::path folder_;
  Manifest manifest_;
  bool has_weights_;
  std::map<std::string, std::shared_ptr<const MappedFile>> mapped_;
};

}  // namespace isoline::artifact
