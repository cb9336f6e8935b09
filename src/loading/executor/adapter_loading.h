#pragma once

#include "checkpoint/adapter/adapter_files.h"
#include "loading/executor/executor.h"

// From an adapter's files to its weights. Any thread may call these, even while an engine runs.
namespace isoline::loading {

// An adapter as the backends run it. The second part is null if it leaves the encoder alone.
struct AdapterWeights {
  std::shared_ptr<const backends::LoadedAdapter> language;
  std::shared_ptr<const backends::LoadedAdapter> encoder;
};

// The adapter's folder, which is downloaded if need be.
std::filesystem::path locate_adapter(const AdapterSource& adapter, const Options& options);

struct BoundAdapter {
  graph::Adapter meaning;
  Digest digest;  // Of its files.
};
BoundAdapter read_adapter(Executor& executor, const AdapterSource& given,
                          const checkpoint::AdapterFiles& files);

// With `check`, it is self-checked as the model was.
AdapterWeights load_adapter(Executor& executor, const graph::Adapter& adapter, bool check);

// All of those at once, for whoever has no AdapterStore. A failure names the adapter.
struct CheckedAdapter {
  CheckedAdapter(Executor& executor, const AdapterSource& adapter);

  graph::Adapter meaning;
  AdapterWeights weights;
};

}  // namespace isoline::loading
