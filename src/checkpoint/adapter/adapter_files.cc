#include "checkpoint/adapter/adapter_files.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/memory.h"
#include "checkpoint/adapter/torch_archive.h"

namespace isoline::checkpoint {
namespace {

bool is_finite(const HeldTensor& tensor) {
  constexpr size_t kAtOnce = 4096;
  const size_t size = size_of(tensor.dtype);
  std::array<float, kAtOnce> values{};
  for (size_t at = 0; at < tensor.bytes->size(); at += kAtOnce * size) {
    const auto some =
        std::span(values).first(std::min(kAtOnce, (tensor.bytes->size() - at) / size));
    widen(tensor.dtype, tensor.bytes->data() + at, some);
    if (!std::ranges::all_of(some, [](float x) { return std::isfinite(x); })) return false;
  }
  return true;
}

}  // namespace

AdapterFiles::AdapterFiles(const std::filesystem::path& folder)
    : fields_(JsonFields::read(folder / kAdapterConfigFile)), config_(fields_) {
  if (std::filesystem::exists(folder / kAdapterWeightFile)) {
    stored_ = read_safetensors(folder / kAdapterWeightFile);
  } else if (std::filesystem::exists(folder / kAdapterPickleFile)) {
    pickle_ = std::make_shared<const File>(folder / kAdapterPickleFile);
  } else {
    fail("{} has neither {} nor {}", folder.string(), kAdapterWeightFile, kAdapterPickleFile);
  }
}

AdapterFiles::Contents AdapterFiles::read() const {
  // The file, its tensors, and their packed form may all be in memory at once.
  const size_t room = available_memory();
  size_t bytes = pickle_ ? pickle_->size() : 0;
  for (const auto& [name, tensor] : stored_) bytes += tensor.bytes;
  if (bytes > room / 3)
    fail("loading it takes {} of memory, and {} is available", format_bytes(3 * bytes),
         format_bytes(room));

  Contents contents;
  if (pickle_) contents.tensors = read_torch_archive(*pickle_, room - bytes);
  for (const auto& [name, tensor] : stored_) {
    HeldTensor& held = contents.tensors[name] = {tensor.expect_floats(), tensor.shape};
    held.bytes = std::make_shared<const std::vector<std::byte>>(tensor.read());
  }

  Hasher hasher;
  hasher.add(to_text(fields_.json()));
  for (const auto& [name, tensor] : contents.tensors) {
    if (!is_finite(tensor)) fail("its tensor {} is not finite", name);
    hasher.add(name)
        .add(name_of(tensor.dtype))
        .add(to_string(tensor.shape))
        .add(std::span(*tensor.bytes));
  }
  contents.digest = hasher.finish();
  return contents;
}

}  // namespace isoline::checkpoint
