#include "checkpoint/adapter/torch_archive.h"

#include <zip.h>

#include "base/error.h"
#include "base/memory.h"
#include "checkpoint/adapter/pickle.h"

namespace isoline::checkpoint {
namespace {

constexpr size_t kMaxPickleBytes = size_t{16} << 20U;

class Archive {
 public:
  Archive(const File& file, size_t most_bytes) : bytes_(file.size()), room_(most_bytes) {
    file.read(0, bytes_);
    zip_source_t* source = zip_source_buffer_create(bytes_.data(), bytes_.size(), 0, nullptr);
    zip_.reset(zip_open_from_source(source, ZIP_RDONLY, nullptr));
    if (!zip_) zip_source_free(source);
    const char* first = zip_ ? zip_get_name(zip_.get(), 0, 0) : nullptr;
    if (first == nullptr) fail("it is not a zip archive, as torch.save has written since 1.6");
    folder_ = std::string_view(first).substr(0, std::string_view(first).find('/') + 1);
  }

  bool has(const std::string& name) const {
    return zip_name_locate(zip_.get(), (folder_ + name).c_str(), 0) >= 0;
  }

  std::string read(const std::string& name, size_t most) const {
    zip_stat_t entry;
    if (zip_stat(zip_.get(), (folder_ + name).c_str(), 0, &entry) != 0) fail("it lacks {}", name);
    if (entry.size > std::min(most, bytes_.size())) fail("its {} is too large", name);
    // One byte more makes the library reach the end, where it checks the CRC.
    std::string contents(entry.size + 1, '\0');
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member(
        zip_fopen_index(zip_.get(), entry.index, 0), zip_fclose);
    if (!member ||
        zip_fread(member.get(), contents.data(), contents.size()) !=
            static_cast<zip_int64_t>(entry.size) ||
        zip_fread(member.get(), &contents.back(), 1) != 0) {
      fail("its {} is damaged", name);
    }
    contents.pop_back();
    return contents;
  }

  HeldTensor gather(const std::string& name, const PickledTensor& view) {
    const bool is_matrix = view.shape.size() == 2;
    if (!is_matrix && view.shape.size() != 1) fail("{} is neither a vector nor a matrix", name);
    if (view.storage != storage_name_ || storage_.empty()) {
      storage_ = read("data/" + (storage_name_ = view.storage), SIZE_MAX);
      take_room(storage_.size());
    }
    const size_t size = size_of(view.dtype);
    const size_t stored = storage_.size() / size;
    const size_t rows = is_matrix ? view.shape[0] : 1;
    const size_t columns = view.shape.back();
    const auto reach = [](size_t count, size_t stride) {
      return static_cast<double>(count - 1) * static_cast<double>(stride);
    };
    if (rows == 0 || columns == 0 || rows > stored / columns ||
        static_cast<double>(view.offset) + reach(rows, view.strides[0]) +
                reach(columns, view.strides.back()) >=
            static_cast<double>(stored)) {
      fail("{} is empty, or reaches beyond its storage", name);
    }
    take_room(rows * columns * size);
    auto bytes = std::make_shared<std::vector<std::byte>>(rows * columns * size);
    for (size_t i = 0; i < rows * columns; ++i) {
      const size_t from =
          view.offset + i / columns * view.strides[0] + i % columns * view.strides.back();
      std::copy_n(reinterpret_cast<const std::byte*>(&storage_[from * size]), size,
                  &(*bytes)[i * size]);
    }
    return {view.dtype, view.shape, std::move(bytes)};
  }

 private:
  // Views can make a small file stand for any amount.
  void take_room(size_t bytes) {
    if (bytes > room_) fail("its tensors do not fit in the memory that is available");
    room_ -= bytes;
  }

  std::vector<std::byte> bytes_;
  size_t room_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip_{nullptr, zip_discard};
  std::string folder_;
  std::string storage_name_;
  std::string storage_;
};

}  // namespace

HeldTensors read_torch_archive(const File& file, size_t most_bytes) {
  try {
    Archive archive(file, most_bytes);
    if (archive.has("byteorder") && archive.read("byteorder", 16) != "little")
      fail("it is not little-endian");
    const std::string pickle = archive.read("data.pkl", kMaxPickleBytes);
    HeldTensors tensors;
    for (const auto& [name, view] : read_pickled_tensors(pickle))
      tensors.emplace(name, archive.gather(name, view));
    return tensors;
  } catch (const Error& error) {
    fail("{}: {}", file.path().string(), error.what());
  }
}

}  // namespace isoline::checkpoint
