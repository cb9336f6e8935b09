// A pickle, and then its views of a storage in an archive as torch.save writes it.

#include "checkpoint/adapter/pickle.h"

#include <zip.h>

#include "checkpoint/adapter/torch_archive.h"
#include "fuzz/driver/input.h"

namespace isoline::fuzz {

void run(const Input& input) {
  const std::string pickle = input["data.pkl"];
  if (checkpoint::read_pickled_tensors(pickle).empty()) return;

  const test::TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / "adapter_model.bin";
  zip_t* archive = zip_open(path.c_str(), ZIP_CREATE, nullptr);
  check(archive != nullptr, "the archive can be made");
  for (const auto& [name, contents] : input.sections) {
    zip_source_t* source = zip_source_buffer(archive, contents.data(), contents.size(), 0);
    const zip_int64_t index = zip_file_add(archive, ("a/" + name).c_str(), source, 0);
    if (index < 0) zip_source_free(source);
    zip_set_file_compression(archive, index, ZIP_CM_STORE, 0);
  }
  check(zip_close(archive) == 0, "the archive can be written");

  for (const auto& [name, tensor] : checkpoint::read_torch_archive(File(path), size_t{1} << 20U)) {
    const std::vector<float> values = tensor.as_weight(name).read_all();
    check(values.size() * size_of(tensor.dtype) == tensor.bytes->size(), "a shape fits its bytes");
  }
}

}  // namespace isoline::fuzz
