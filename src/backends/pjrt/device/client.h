#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backends/interface/device.h"
#include "backends/pjrt/tensor_type.h"

namespace isoline::backends::pjrt {

// The plug-in's own objects.
using Buffer = std::shared_ptr<void>;
using Executable = std::shared_ptr<void>;

// What we need of a plug-in. Any thread may call it, and a failure is an Error in its words.
class Client {
 public:
  Client() = default;
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  virtual ~Client() = default;

  virtual std::string platform() const = 0;  // Such as "cpu" or "cuda".
  virtual std::string version() const = 0;   // Of the plug-in and its kind of device.
  virtual size_t devices() const = 0;
  virtual int id_of(size_t device) const = 0;
  virtual std::optional<DeviceMemory> memory(size_t device) const = 0;

  virtual Buffer upload(const TensorType& type, const void* data, size_t device) const = 0;
  // Waiting for a buffer also reports a failure of the programs that made it.
  virtual void download(const Buffer& buffer, std::span<std::byte> out) const = 0;
  virtual void await(const Buffer& buffer) const = 0;

  virtual Executable compile(std::string program, const std::string& options) const = 0;
  virtual std::string serialize(const Executable& executable) const = 0;
  virtual Executable deserialize(std::string_view bytes) const = 0;

  // Starts it on `device`; or, given none, on all its replicas, which take equal shares of the
  // arguments and of the results.
  virtual std::vector<Buffer> execute(const Executable& executable,
                                      std::span<void* const> arguments, size_t results,
                                      std::optional<size_t> device, size_t replicas = 1) const = 0;
};

struct ClientOptions {
  size_t devices_wanted = 1;  // A CPU plug-in makes that many. Others have what they have.
  // Of each device's memory, for the pool of XLA's CUDA plug-in. Others refuse the option.
  std::optional<float> memory_fraction;
};

std::unique_ptr<Client> open_plugin(const std::filesystem::path& file,
                                    const ClientOptions& options);

}  // namespace isoline::backends::pjrt
