// A compiled model's manifest and index of weights, behind checksums that are made to match.

#include "artifact/checksum.h"
#include "artifact/compiled_model.h"
#include "artifact/unpacker.h"
#include "checkpoint/file_names.h"
#include "fuzz/driver/input.h"

namespace isoline::fuzz {
namespace {

using namespace artifact;
using checkpoint::kLayoutsFile;
using checkpoint::kManifestFile;

constexpr size_t kWeightBytes = 4096;

std::string sealed(const std::string& manifest) {
  const std::string start = manifest.substr(0, manifest.rfind('}')) + R"(,"checksum":")";
  return start + checksum_of(start) + "\"\n}\n";
}

// The sanitizer does not watch the end of a mapped file, so one panel is read from the heap too.
void read_one_panel(const Form& form) {
  if (form.layout.panel_bytes > kWeightBytes) return;
  const Unpacker unpacker(form);
  const std::vector<std::byte> panel(form.layout.panel_bytes);
  const size_t row = form.layout.panel_rows - 1;
  if (form.quantization) {
    unpacker.read_codes(panel.data(), *form.quantization, {&row, 1});
  } else {
    std::vector<std::byte> out(form.columns * size_of(form.dtype));
    unpacker.read_values(panel.data(), row, out);
  }
}

}  // namespace

void run(const Input& input) {
  const test::TemporaryFolder folder;
  folder.write(kManifestFile,
               input.has("unsealed") ? input[kManifestFile] : sealed(input[kManifestFile]));
  Manifest manifest = Manifest::read(folder.path()).value();
  folder.write(kManifestFile, manifest.text());
  check(Manifest::read(folder.path())->files == manifest.files, "a manifest can be read back");

  std::string weights = input["weights-0.bin"];
  weights.resize(kWeightBytes);
  for (const auto& [name, contents] :
       {std::pair(kLayoutsFile, input[kLayoutsFile]), {"weights-0.bin", weights}}) {
    folder.write(name, contents);
    if (manifest.files.contains(name))
      manifest.files[name] = {contents.size(), checksum_of(contents)};
  }
  ThreadPool pool(1);
  const CompiledModel model(folder.path(), manifest, checkpoint::Contents::kWeights, pool);
  for (const auto& [name, weight] : model.catalog(true).weights) {
    weight.read_rows(0, 1);
    weight.read_rows(weight.rows() - 1, 1);
  }
  for (const Form& form : WeightIndex::parse(input.fields(kLayoutsFile)).forms)
    read_one_panel(form);
}

}  // namespace isoline::fuzz
