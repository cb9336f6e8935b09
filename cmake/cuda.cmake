# Finds NVIDIA's compiler: on the PATH, among pip's build requirements, or where scripts/common.sh
# unpacks its wheels. Without one, the program is built for the CPU and PJRT alone.
option(ISOLINE_CUDA "Build the CUDA backend, if nvcc 13 is there" ON)

function(is_recent_nvcc result candidate)
  execute_process(COMMAND ${candidate} --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release 13\\.")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# A sanitizer sees nothing of what the GPU does, and the emulator makes checks of its own.
if(ISOLINE_CUDA AND NOT ISOLINE_SANITIZERS)
  find_program(ISOLINE_NVCC nvcc VALIDATOR is_recent_nvcc
               PATHS /usr/local/cuda/bin $ENV{XDG_CACHE_HOME} $ENV{HOME}/.cache
               PATH_SUFFIXES isoline/nvcc-13.0/nvidia/cu13/bin nvidia/cu13/bin)
endif()
if(ISOLINE_CUDA AND ISOLINE_NVCC)
  file(REAL_PATH ${ISOLINE_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH programs)
  find_path(ISOLINE_CUDA_HEADERS cuda.h HINTS ${programs}/../include REQUIRED)
  set(ISOLINE_HAS_CUDA ON)
endif()

# Compiles the kernels into isoline.fatbin, and embeds that in `target`.
function(isoline_add_fatbin target)
  set(fatbin ${CMAKE_BINARY_DIR}/isoline.fatbin)
  set(source ${PROJECT_SOURCE_DIR}/src/backends/cuda/kernels/kernels.cu)
  # No multiply is fused unless the code says so, and subnormals are flushed as on the CPU.
  set(flags -std=c++20 --expt-relaxed-constexpr -fmad=false -ftz=true -I${PROJECT_SOURCE_DIR}/src
            "-DISOLINE_SIMT=\"backends/cuda/kernels/simt.h\"")
  if(NOT CMAKE_CROSSCOMPILING)  # The kernels are the same for every host.
    list(APPEND flags -ccbin ${CMAKE_CXX_COMPILER})
  endif()
  # The kernels are fitted to the registers that the pinned release gives them.
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE release)
  if(CMAKE_COMPILE_WARNING_AS_ERROR AND release MATCHES "release 13\\.0")
    list(APPEND flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror)
  endif()
  # The PTX is for later GPUs, whose drivers compile it. The tests read it from the kept files.
  set(kept ${CMAKE_BINARY_DIR}/nvcc)
  file(MAKE_DIRECTORY ${kept})
  add_custom_command(
    OUTPUT ${fatbin} DEPENDS ${source} DEPFILE ${fatbin}.d VERBATIM
    COMMENT "Compiling the CUDA kernels"
    COMMAND ${nvcc} ${flags} -fatbin --threads 0 --compress-mode=size --keep --keep-dir ${kept}
            "-gencode=arch=compute_80,code=[sm_80,compute_80]" -gencode=arch=compute_90a,code=sm_90a
            -gencode=arch=compute_120f,code=sm_120f -MD -MF ${fatbin}.d -o ${fatbin} ${source})

  set(holder ${CMAKE_BINARY_DIR}/embedded/fatbin.cc)
  file(CONFIGURE OUTPUT ${holder} CONTENT [[
asm(".section .rodata; .balign 64; .globl isoline_fatbin; .hidden isoline_fatbin;"
    "isoline_fatbin: .incbin \"isoline.fatbin\"; .previous");
]])
  add_library(cuda_fatbin OBJECT ${holder})
  # ccache does not see the file that is included.
  set_target_properties(cuda_fatbin PROPERTIES CXX_COMPILER_LAUNCHER "")
  target_compile_options(cuda_fatbin PRIVATE -Wa,-I${CMAKE_BINARY_DIR})
  set_source_files_properties(${holder} PROPERTIES OBJECT_DEPENDS ${fatbin})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:cuda_fatbin>)
endfunction()
