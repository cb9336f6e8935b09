// Compiles StableHLO programs with XLA's CUDA plug-in, for a GPU that need not be there.
//
//   compile_for_cuda PLUGIN DESCRIPTION REPLICAS PROGRAM...
//
// DESCRIPTION is a GpuTargetConfigProto as text. It stops at the first failure.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

PJRT_NamedValue text_option(std::string_view name, std::string_view text) {
  PJRT_NamedValue option{PJRT_NamedValue_STRUCT_SIZE, nullptr, name.data(), name.size(),
                         PJRT_NamedValue_kString};
  option.string_value = text.data();
  option.value_size = text.size();
  return option;
}

// A CompileOptionsProto with these replicas of one partition, in protobuf's wire format.
std::string compile_options(char replicas) { return {0x1a, 4, 0x20, replicas, 0x28, 1}; }

class Compiler {
 public:
  Compiler(const std::string& plugin, const std::string& description, int replicas)
      : options_(compile_options(static_cast<char>(replicas))) {
    void* library = ::dlopen(plugin.c_str(), RTLD_NOW);
    if (library == nullptr) throw std::runtime_error(::dlerror());
    api_ = reinterpret_cast<const PJRT_Api* (*)()>(::dlsym(library, "GetPjrtApi"))();
    PJRT_Plugin_Initialize_Args start{PJRT_Plugin_Initialize_Args_STRUCT_SIZE};
    check(api_->PJRT_Plugin_Initialize(&start), plugin);

    constexpr std::string_view kPlatform = "cuda";
    const std::string one_host = "1x1x" + std::to_string(replicas);
    const std::vector options{text_option("target_config", description),
                              text_option("topology", one_host)};
    PJRT_TopologyDescription_Create_Args args{
        .struct_size = PJRT_TopologyDescription_Create_Args_STRUCT_SIZE,
        .topology_name = kPlatform.data(),
        .topology_name_size = kPlatform.size(),
        .create_options = options.data(),
        .num_options = options.size()};
    check(api_->PJRT_TopologyDescription_Create(&args), "the GPU's description");
    topology_ = args.topology;
  }

  void compile(const std::string& file) const {
    constexpr std::string_view kFormat = "mlir";
    std::ostringstream contents;
    contents << std::ifstream(file).rdbuf();
    std::string text = contents.str();
    const PJRT_Program program{PJRT_Program_STRUCT_SIZE, nullptr,       text.data(), text.size(),
                               kFormat.data(),           kFormat.size()};
    PJRT_Compile_Args args{.struct_size = PJRT_Compile_Args_STRUCT_SIZE,
                           .topology = topology_,
                           .program = &program,
                           .compile_options = options_.data(),
                           .compile_options_size = options_.size()};
    check(api_->PJRT_Compile(&args), file);
    PJRT_Executable_Destroy_Args done{PJRT_Executable_Destroy_Args_STRUCT_SIZE, nullptr,
                                      args.executable};
    check(api_->PJRT_Executable_Destroy(&done), file);
  }

 private:
  void check(PJRT_Error* error, const std::string& subject) const {
    if (error == nullptr) return;
    PJRT_Error_Message_Args args{PJRT_Error_Message_Args_STRUCT_SIZE, nullptr, error};
    api_->PJRT_Error_Message(&args);
    throw std::runtime_error(subject + ": " + std::string(args.message, args.message_size));
  }

  std::string options_;
  const PJRT_Api* api_ = nullptr;
  const PJRT_TopologyDescription* topology_ = nullptr;
};

}  // namespace

int main(int count, char** words) {
  try {
    const std::vector<std::string> arguments(words + 1, words + count);
    const Compiler compiler(arguments.at(0), arguments.at(1), std::stoi(arguments.at(2)));
    for (size_t i = 3; i < arguments.size(); ++i) compiler.compile(arguments[i]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
