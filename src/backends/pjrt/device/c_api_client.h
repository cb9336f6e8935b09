#pragma once

#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <array>
#include <numeric>

#include "backends/pjrt/device/client.h"
#include "base/error.h"

// Declares `args` for one of the API's functions, and calls it with them.
#define ISOLINE_PJRT_CALL(function, ...)                                                       \
  PJRT_##function##_Args args{.struct_size = PJRT_##function##_Args_STRUCT_SIZE, __VA_ARGS__}; \
  check(api_->PJRT_##function(&args), #function)

namespace isoline::backends::pjrt {

class CApiClient final : public Client {
 public:
  CApiClient(const std::filesystem::path& file, const ClientOptions& options)
      : api_(load(file)), memory_fraction_(options.memory_fraction.value_or(1)) {
    {
      ISOLINE_PJRT_CALL(Plugin_Initialize);
    }
    PJRT_NamedValue fraction = option("memory_fraction", PJRT_NamedValue_kFloat);
    fraction.float_value = memory_fraction_;
    create(std::span(&fraction, options.memory_fraction ? 1 : 0));
    if (platform() == "cpu" && devices_.size() < options.devices_wanted) {
      PJRT_NamedValue count = option("cpu_device_count", PJRT_NamedValue_kInt64);
      count.int64_value = static_cast<int64_t>(options.devices_wanted);
      create({&count, 1});
    }
    if (devices_.empty()) fail("{} finds no device", file.string());
  }

  std::string platform() const override {
    ISOLINE_PJRT_CALL(Client_PlatformName, .client = client_.get());
    return {args.platform_name, args.platform_name_size};
  }

  std::string version() const override {
    ISOLINE_PJRT_CALL(Client_PlatformVersion, .client = client_.get());
    return fmt::format("{}, API 0.{}, {}",
                       std::string_view(args.platform_version, args.platform_version_size),
                       api_->pjrt_api_version.minor_version, kind());
  }

  size_t devices() const override { return devices_.size(); }

  int id_of(size_t device) const override {
    ISOLINE_PJRT_CALL(DeviceDescription_Id, .device_description = description_of(device));
    return args.id;
  }

  std::optional<DeviceMemory> memory(size_t device) const override {
    try {
      ISOLINE_PJRT_CALL(Device_MemoryStats, .device = devices_[device]);
      if (!args.bytes_limit_is_set || args.bytes_limit <= args.bytes_in_use) return std::nullopt;
      return DeviceMemory{
          static_cast<size_t>(static_cast<double>(args.bytes_limit) / memory_fraction_),
          static_cast<size_t>(args.bytes_limit - args.bytes_in_use)};
    } catch (const Error&) {
      return std::nullopt;  // The function is optional.
    }
  }

  Buffer upload(const TensorType& type, const void* data, size_t device) const override {
    constexpr std::array kTypes{PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,
                                PJRT_Buffer_Type_U32,  PJRT_Buffer_Type_S32, PJRT_Buffer_Type_F16,
                                PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32};
    const std::vector<int64_t> dims(type.dims.begin(), type.dims.end());
    ISOLINE_PJRT_CALL(Client_BufferFromHostBuffer, .client = client_.get(), .data = data,
                      .type = kTypes[static_cast<size_t>(type.element)], .dims = dims.data(),
                      .num_dims = dims.size(),
                      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
                      .device = devices_[device]);
    Buffer buffer = own(args.buffer);
    finish(args.done_with_host_buffer);
    return buffer;
  }

  void download(const Buffer& buffer, std::span<std::byte> out) const override {
    // Without a layout the bytes come in the device's. XLA takes row-major only as untiled tiles.
    std::vector<int64_t> minor_to_major(rank_of(buffer));
    std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
    PJRT_Buffer_MemoryLayout layout{PJRT_Buffer_MemoryLayout_STRUCT_SIZE};
    layout.type = PJRT_Buffer_MemoryLayout_Type_Tiled;
    layout.tiled = {PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE, nullptr, minor_to_major.data(),
                    minor_to_major.size()};
    ISOLINE_PJRT_CALL(Buffer_ToHostBuffer, .src = static_cast<PJRT_Buffer*>(buffer.get()),
                      .host_layout = &layout, .dst = out.data(), .dst_size = out.size());
    finish(args.event);
  }

  void await(const Buffer& buffer) const override {
    ISOLINE_PJRT_CALL(Buffer_ReadyEvent, .buffer = static_cast<PJRT_Buffer*>(buffer.get()));
    finish(args.event);
  }

  Executable compile(std::string program, const std::string& options) const override {
    constexpr std::string_view kFormat = "mlir";
    const PJRT_Program code{PJRT_Program_STRUCT_SIZE, nullptr,        program.data(),
                            program.size(),           kFormat.data(), kFormat.size()};
    ISOLINE_PJRT_CALL(Client_Compile, .client = client_.get(), .program = &code,
                      .compile_options = options.data(), .compile_options_size = options.size());
    return own(args.executable);
  }

  std::string serialize(const Executable& executable) const override {
    const auto unloaded = unload(executable);
    ISOLINE_PJRT_CALL(Executable_Serialize, .executable = unloaded.get());
    std::string bytes(args.serialized_bytes, args.serialized_bytes_size);
    args.serialized_executable_deleter(args.serialized_executable);
    return bytes;
  }

  Executable deserialize(std::string_view bytes) const override {
    ISOLINE_PJRT_CALL(Executable_DeserializeAndLoad, .client = client_.get(),
                      .serialized_executable = bytes.data(),
                      .serialized_executable_size = bytes.size());
    return own(args.loaded_executable);
  }

  std::vector<Buffer> execute(const Executable& executable, std::span<void* const> arguments,
                              size_t results, std::optional<size_t> device,
                              size_t replicas) const override {
    std::vector<PJRT_Buffer*> in;
    in.reserve(arguments.size());
    for (void* argument : arguments) in.push_back(static_cast<PJRT_Buffer*>(argument));
    std::vector<PJRT_Buffer*> out(results);
    std::vector<PJRT_Buffer* const*> in_lists(replicas);
    std::vector<PJRT_Buffer**> out_lists(replicas);
    for (size_t i = 0; i < replicas; ++i) {
      in_lists[i] = in.data() + i * in.size() / replicas;
      out_lists[i] = out.data() + i * out.size() / replicas;
    }
    PJRT_ExecuteOptions options{PJRT_ExecuteOptions_STRUCT_SIZE};
    // Neuron's plug-in needs these to be asked for. Waiting on them would serialize the launches.
    std::vector<PJRT_Event*> completions(replicas);
    ISOLINE_PJRT_CALL(LoadedExecutable_Execute,
                      .executable = static_cast<PJRT_LoadedExecutable*>(executable.get()),
                      .options = &options, .argument_lists = in_lists.data(),
                      .num_devices = replicas, .num_args = in.size() / replicas,
                      .output_lists = out_lists.data(),
                      .device_complete_events = completions.data(),
                      .execute_device = device ? devices_[*device] : nullptr);
    for (PJRT_Event* completion : completions) {
      if (completion != nullptr) own(completion).reset();
    }
    std::vector<Buffer> buffers;
    buffers.reserve(results);
    for (PJRT_Buffer* buffer : out) buffers.push_back(own(buffer));
    return buffers;
  }

 private:
  // A plug-in is never unloaded: its threads may outlive its client.
  static const PJRT_Api* load(const std::filesystem::path& file) {
    void* library = ::dlopen(absolute(file).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) fail("cannot load the PJRT plug-in: {}", ::dlerror());
    const auto get = reinterpret_cast<const PJRT_Api* (*)()>(::dlsym(library, "GetPjrtApi"));
    const PJRT_Api* api = get != nullptr ? get() : nullptr;
    if (api == nullptr) fail("{} is not a PJRT plug-in: it has no GetPjrtApi", file.string());
    if (api->pjrt_api_version.major_version != PJRT_API_MAJOR ||
        api->struct_size <= offsetof(PJRT_Api, PJRT_Buffer_ReadyEvent)) {
      fail("{} has version {}.{} of the PJRT API, and this build is for {}.{}", file.string(),
           api->pjrt_api_version.major_version, api->pjrt_api_version.minor_version, PJRT_API_MAJOR,
           PJRT_API_MINOR);
    }
    return api;
  }

  static PJRT_NamedValue option(std::string_view name, PJRT_NamedValue_Type type) {
    PJRT_NamedValue value{PJRT_NamedValue_STRUCT_SIZE, nullptr, name.data(), name.size(), type};
    value.value_size = 1;
    return value;
  }

  size_t rank_of(const Buffer& buffer) const {
    ISOLINE_PJRT_CALL(Buffer_Dimensions, .buffer = static_cast<PJRT_Buffer*>(buffer.get()));
    return args.num_dims;
  }

  void create(std::span<const PJRT_NamedValue> options) {
    client_.reset();
    ISOLINE_PJRT_CALL(Client_Create, .create_options = options.data(),
                      .num_options = options.size());
    client_ = owned<PJRT_Client_Destroy_Args>(args.client, api_->PJRT_Client_Destroy,
                                              PJRT_Client_Destroy_Args_STRUCT_SIZE);
    find_devices();
  }

  void find_devices() {
    ISOLINE_PJRT_CALL(Client_AddressableDevices, .client = client_.get());
    devices_.assign(args.addressable_devices,
                    args.addressable_devices + args.num_addressable_devices);
  }

  PJRT_DeviceDescription* description_of(size_t device) const {
    ISOLINE_PJRT_CALL(Device_GetDescription, .device = devices_[device]);
    return args.device_description;
  }

  std::string_view kind() const {
    ISOLINE_PJRT_CALL(DeviceDescription_Kind, .device_description = description_of(0));
    return {args.device_kind, args.device_kind_size};
  }

  std::shared_ptr<PJRT_Executable> unload(const Executable& executable) const {
    ISOLINE_PJRT_CALL(LoadedExecutable_GetExecutable,
                      .loaded_executable = static_cast<PJRT_LoadedExecutable*>(executable.get()));
    return owned<PJRT_Executable_Destroy_Args>(args.executable, api_->PJRT_Executable_Destroy,
                                               PJRT_Executable_Destroy_Args_STRUCT_SIZE);
  }

  void finish(PJRT_Event* event) const {
    const auto held = own(event);
    ISOLINE_PJRT_CALL(Event_Await, .event = event);
  }

  // Each object keeps the client alive. A failure to destroy one can only be dropped.
  template <typename Args, typename Object>
  std::shared_ptr<Object> owned(Object* object, PJRT_Error* (*destroy)(Args*), size_t size) const {
    return {object, [destroy, size, api = api_, client = client_](Object* gone) {
              Args args{size, nullptr, gone};
              if (PJRT_Error* error = destroy(&args)) take_message(*api, error);
            }};
  }

  Buffer own(PJRT_Buffer* buffer) const {
    return owned(buffer, api_->PJRT_Buffer_Destroy, PJRT_Buffer_Destroy_Args_STRUCT_SIZE);
  }

  std::shared_ptr<PJRT_Event> own(PJRT_Event* event) const {
    return owned(event, api_->PJRT_Event_Destroy, PJRT_Event_Destroy_Args_STRUCT_SIZE);
  }

  Executable own(PJRT_LoadedExecutable* executable) const {
    return owned(executable, api_->PJRT_LoadedExecutable_Destroy,
                 PJRT_LoadedExecutable_Destroy_Args_STRUCT_SIZE);
  }

  static std::string take_message(const PJRT_Api& api, PJRT_Error* error) {
    constexpr size_t kLongest = 2000;  // A compiler may quote the whole program.
    PJRT_Error_Message_Args text{PJRT_Error_Message_Args_STRUCT_SIZE, nullptr, error};
    api.PJRT_Error_Message(&text);
    std::string message(text.message, std::min(text.message_size, kLongest));
    PJRT_Error_Destroy_Args gone{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    api.PJRT_Error_Destroy(&gone);
    return message;
  }

  void check(PJRT_Error* error, const char* function) const {
    if (error != nullptr) fail("the plug-in's {} failed: {}", function, take_message(*api_, error));
  }

  const PJRT_Api* api_;
  float memory_fraction_;
  std::shared_ptr<PJRT_Client> client_;
  std::vector<PJRT_Device*> devices_;
};

}  // namespace isoline::backends::pjrt
