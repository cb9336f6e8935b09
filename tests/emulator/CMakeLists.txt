# A stand-in for NVIDIA's driver, which runs the CUDA kernels on the host. It is never installed.
add_library(emulator_core OBJECT EXCLUDE_FROM_ALL block.cc hopper.cc memory.cc scheduler.cc
            traffic.cc warp_ops.cc ${PROJECT_SOURCE_DIR}/src/base/dtype.cc)
target_include_directories(emulator_core PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
# By name, so that a build which does not need the emulator does not need the library.
target_link_libraries(emulator_core PUBLIC boost_context)
target_compile_definitions(emulator_core PUBLIC ISOLINE_SIMT="emulator/simt.h")
# Hardware multiply-adds and vectors make it several times faster, and change no bit.
target_compile_options(emulator_core PUBLIC -fno-trapping-math -fno-math-errno ${ISOLINE_VECTORIZE})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(emulator_core PUBLIC -march=x86-64-v3)
endif()

add_library(gpu_emulator SHARED EXCLUDE_FROM_ALL driver.cc kernels.cc)
target_link_libraries(gpu_emulator PRIVATE emulator_core)
target_include_directories(gpu_emulator SYSTEM PRIVATE ${ISOLINE_CUDA_HEADERS})
set_source_files_properties(driver.cc PROPERTIES COMPILE_OPTIONS -fvisibility=default)
set_target_properties(gpu_emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/emulator)

# One for NCCL, since the real one would find no GPU.
add_library(nccl_emulator SHARED EXCLUDE_FROM_ALL nccl.cc)
target_link_libraries(nccl_emulator PRIVATE gpu_emulator)
target_include_directories(nccl_emulator PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(nccl_emulator SYSTEM PRIVATE ${ISOLINE_CUDA_HEADERS})
set_target_properties(nccl_emulator PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/emulator)

if(NOT ISOLINE_TESTS)
  return()
endif()

find_path(ISOLINE_GPU_REFERENCES mmasim PATHS $ENV{XDG_CACHE_HOME} $ENV{HOME}/.cache
          PATH_SUFFIXES isoline/gpu-references-1 REQUIRED)
add_executable(emulator_test faults_test.cc hopper_faults_test.cc layouts_test.cc
               shortcuts_test.cc)
target_include_directories(
  emulator_test SYSTEM PRIVATE ${ISOLINE_CUDA_HEADERS}
  ${ISOLINE_GPU_REFERENCES}/cutlass_library/source/include
  ${ISOLINE_GPU_REFERENCES}/nvidia/cu13/include/cccl)
target_link_libraries(emulator_test PRIVATE emulator_core isoline_test_support)
set_target_properties(emulator_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_test(NAME emulator COMMAND emulator_test)

# The CUDA backend is held to the CPU and the reference, on both classes of tensor cores.
target_link_libraries(cuda_test PRIVATE isoline_sharded isoline_verify)
add_dependencies(cuda_test nccl_emulator)
set(emulated ${CMAKE_COMMAND} -E env LD_LIBRARY_PATH=${CMAKE_BINARY_DIR}/emulator)
add_test(NAME cuda_hopper COMMAND ${emulated} ISOLINE_EMULATED_GPUS=2 $<TARGET_FILE:cuda_test>)
add_test(NAME cuda_ampere COMMAND ${emulated} ISOLINE_EMULATED_SM=80 $<TARGET_FILE:cuda_test>
                                  --gtest_filter=Models*Native*:TensorCores*)
