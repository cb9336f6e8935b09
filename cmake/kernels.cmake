# Compiles the kernels once for each instruction set of the target architecture, into `target`.
function(isoline_add_kernels target)
  set(flags_portable "")
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(flags_avx512_vnni ${flags_avx512} -mavx512vnni)
  set(flags_avx512_bf16 ${flags_avx512_vnni} -mavx512vbmi -mavx512bf16)
  set(flags_avx512_amx ${flags_avx512_vnni} -mamx-tile -mamx-int8)
  set(flags_avx512_amx_bf16 ${flags_avx512_bf16} -mamx-tile -mamx-int8 -mamx-bf16)
  set(flags_neon "")
  set(flags_neon_dot -march=armv8.2-a+dotprod)
  set(flags_neon_i8mm -march=armv8.2-a+dotprod+i8mm)

  set(instruction_sets portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND instruction_sets avx2 avx512 avx512_vnni avx512_bf16 avx512_amx avx512_amx_bf16)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(APPEND instruction_sets neon neon_dot neon_i8mm)
  endif()

  # Instrumented, the unrolled tiles take minutes to compile for each set, and -O2 doubles that.
  if(ISOLINE_SANITIZERS AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(rolled -O1 -fdisable-tree-cunrolli -fdisable-tree-cunroll -fdisable-rtl-loop2_unroll)
  endif()

  # A sanitizer's build runs where it is made, so it leaves out the sets that cannot run there.
  set(features avx2=avx2 avx512=avx512vl avx512_vnni=avx512_vnni avx512_bf16=avx512_bf16
               avx512_amx=amx_int8 avx512_amx_bf16=amx_bf16 neon_dot=asimddp neon_i8mm=i8mm)
  if(ISOLINE_SANITIZERS)
    file(STRINGS /proc/cpuinfo host REGEX "^(flags|Features)" LIMIT_COUNT 1)
    set(empty_table ${CMAKE_BINARY_DIR}/units/no_kernels.cc)
    file(CONFIGURE OUTPUT ${empty_table} CONTENT [[
#include "backends/cpu/kernels/kernels.h"
namespace isoline::backends::cpu::ISOLINE_ISA { extern const Kernels kKernels{}; }
]])
  endif()

  set(source ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src/backends/cpu/kernels/entry_points.cc)
  foreach(isa IN LISTS instruction_sets)
    string(REGEX REPLACE "_.*" "" vector_layer ${isa})
    string(REGEX MATCH ";${isa}=([^;]+)" needs_feature ";${features}")
    if(host AND needs_feature AND NOT host MATCHES " ${CMAKE_MATCH_1}")
      add_library(kernels_${isa} OBJECT ${empty_table})
    else()
      add_library(kernels_${isa} OBJECT ${source})
    endif()
    target_compile_options(kernels_${isa} PRIVATE -O2 ${flags_${isa}} ${rolled})
    target_compile_definitions(kernels_${isa} PRIVATE ISOLINE_ISA=${isa}
      ISOLINE_VECTOR_LAYER="backends/cpu/kernels/vec_${vector_layer}.h")
    target_include_directories(kernels_${isa} PRIVATE
      $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  endforeach()
endfunction()
