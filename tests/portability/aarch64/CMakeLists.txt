# Cross-builds the digest program as one static executable. It takes only the sources that need no
# compiled library; Debian's cross compiler finds fmt's and nlohmann's headers among the host's.
cmake_minimum_required(VERSION 3.25)
project(isoline_digest LANGUAGES CXX)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
include(${root}/cmake/compiler.cmake)
include(${root}/cmake/kernels.cmake)
include(${root}/cmake/units.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     ${root}/src/graph/*.cc ${root}/src/backends/interface/*.cc ${root}/src/backends/cpu/*.cc)
list(FILTER sources EXCLUDE REGEX "(_test|/entry_points|/bind_adapter|/stacked_lora)\\.cc$")
foreach(name base/dtype base/file base/mapped_file base/memory base/portable_math base/thread_pool
        checkpoint/dummy checkpoint/quantization checkpoint/quantize checkpoint/rotation
        checkpoint/weight backends/sampling/sampler engine/requests/sampling_rules)
  list(APPEND sources ${root}/src/${name}.cc)
endforeach()

add_executable(digest ../digest.cc)
isoline_add_sources(digest ${sources})
target_include_directories(digest PRIVATE ${root}/src ${root}/tests)
target_compile_definitions(digest PRIVATE FMT_HEADER_ONLY)
# Notes on how GCC 10 changed the passing of some arguments.
target_compile_options(digest PRIVATE -Wno-psabi)
target_link_options(digest PRIVATE -static -pthread)
# Pinning threads needs hwloc, and is dropped as unused.
target_compile_options(digest PRIVATE -ffunction-sections -fdata-sections)
target_link_options(digest PRIVATE -Wl,--gc-sections)
isoline_add_kernels(digest)
