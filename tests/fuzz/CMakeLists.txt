# The `fuzz` preset links each target with libFuzzer. Every other build replays the target's seeds.
add_library(fuzz_input STATIC driver/input.cc)
target_include_directories(fuzz_input PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_input PUBLIC isoline_base)

foreach(driver libfuzzer replay)
  add_library(fuzz_${driver} OBJECT EXCLUDE_FROM_ALL driver/${driver}.cc)
  target_link_libraries(fuzz_${driver} PUBLIC fuzz_input)
endforeach()

function(isoline_fuzz name)
  add_executable(${name}_fuzz ${name}.cc)
  target_link_libraries(${name}_fuzz PRIVATE ${ARGN})
  if(ISOLINE_SANITIZERS MATCHES fuzzer)
    target_link_libraries(${name}_fuzz PRIVATE fuzz_libfuzzer -fsanitize=fuzzer)
  else()
    target_link_libraries(${name}_fuzz PRIVATE fuzz_replay)
    add_test(NAME ${name}_seeds COMMAND ${name}_fuzz ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
  endif()
endfunction()

isoline_fuzz(config isoline_loading)
isoline_fuzz(grammar isoline_text)
isoline_fuzz(jinja isoline_text)
isoline_fuzz(manifest isoline_artifact)
isoline_fuzz(pickle isoline_checkpoint PkgConfig::zip)
isoline_fuzz(reply isoline_text)
isoline_fuzz(request isoline_server -Wl,--allow-multiple-definition)  # It has its own fetch().
isoline_fuzz(safetensors isoline_checkpoint)
isoline_fuzz(tokenizer isoline_text)

# These parse nothing and no target runs a model, so they are built as quickly as they can be.
if(ISOLINE_SANITIZERS MATCHES fuzzer)
  get_directory_property(idle DIRECTORY ${PROJECT_SOURCE_DIR}/src BUILDSYSTEM_TARGETS)
  list(FILTER idle INCLUDE REGEX "^kernels_|^isoline_(collective|cpu|pjrt|reference|sharded|verify)$")
  foreach(target IN LISTS idle)
    target_compile_options(${target} PRIVATE -O0 -fno-sanitize=all -Qunused-arguments)
  endforeach()
endif()
