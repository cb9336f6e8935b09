# Makes the headers under src/FOLDER, and no others, visible to the target and to what links it.
# An #include that points the wrong way through the layers therefore fails to compile.
function(isoline_expose_headers target folder)
  set(root ${CMAKE_BINARY_DIR}/include/${target})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${root}/${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${folder} ${root}/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC ${root})
endfunction()

# Builds src/FOLDER as the library isoline_NAME, and its *_test.cc files as the program NAME_test.
# ABOVE names the layers it may include, LIBRARIES what it uses privately from outside. With
# NEEDS_GPU, CTest is not told of the tests.
function(isoline_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer NEEDS_GPU "FOLDER" "ABOVE;LIBRARIES")
  if(NOT layer_FOLDER)
    set(layer_FOLDER ${name})
  endif()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer_FOLDER}/*.cc)
  set(tests ${sources})
  list(FILTER tests INCLUDE REGEX "_test\\.cc$")
  list(FILTER sources EXCLUDE REGEX "(_test|/main|/kernels/entry_points)\\.cc$")

  add_library(isoline_${name} STATIC)
  isoline_add_sources(isoline_${name} ${sources})
  isoline_expose_headers(isoline_${name} ${layer_FOLDER})
  list(TRANSFORM layer_ABOVE PREPEND isoline_)
  target_link_libraries(isoline_${name} PUBLIC ${layer_ABOVE} PRIVATE ${layer_LIBRARIES})

  if(ISOLINE_TESTS AND tests)
    add_executable(${name}_test)
    isoline_add_sources(${name}_test ${tests})
    target_link_libraries(${name}_test PRIVATE isoline_${name} isoline_test_support)
    if(NOT layer_NEEDS_GPU)
      add_test(NAME ${name} COMMAND ${name}_test)
    endif()
  endif()
endfunction()
