# What every unit test program links: GoogleTest's main, RapidCheck, and the headers in support/.
add_library(isoline_test_support INTERFACE)
target_include_directories(isoline_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(isoline_test_support INTERFACE GTest::gmock GTest::gtest_main rapidcheck)

# The CPU backend is held to the reference, as a whole and op by op. It may not otherwise see these.
target_link_libraries(cpu_test PRIVATE isoline_reference isoline_verify)

add_subdirectory(fuzz)

# A sanitized program cannot run under emulation.
if(NOT ISOLINE_SANITIZERS)
  add_subdirectory(portability)
endif()

# Only for clang-tidy. The tests build it against an installed copy.
if(TARGET isoline_shared)
  add_executable(example_chat EXCLUDE_FROM_ALL ../examples/cpp/chat.cc)
  target_link_libraries(example_chat PRIVATE isoline_shared)
endif()

# A benchmark, which is built only on request.
add_executable(many_cores EXCLUDE_FROM_ALL ../benchmarks/many_cores.cc)
target_link_libraries(many_cores PRIVATE isoline_config)
set_target_properties(many_cores PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

# Shards are run on the CPU backend, and put through the self-check.
target_link_libraries(sharded_test PRIVATE isoline_cpu isoline_verify)

# The self-check is tried on real families and on the CPU backend.
target_link_libraries(verify_test PRIVATE isoline_cpu isoline_models)

if(ISOLINE_PJRT_HEADERS)
  add_library(faulty_plugin MODULE plugin/faulty_plugin.cc)
  target_include_directories(faulty_plugin SYSTEM PRIVATE ${ISOLINE_PJRT_HEADERS})
  target_link_libraries(faulty_plugin PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(faulty_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}
                                                 CXX_VISIBILITY_PRESET default)

  add_executable(compile_for_cuda plugin/compile_for_cuda.cc)
  target_include_directories(compile_for_cuda SYSTEM PRIVATE ${ISOLINE_PJRT_HEADERS})
  target_link_libraries(compile_for_cuda PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(compile_for_cuda PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
endif()
