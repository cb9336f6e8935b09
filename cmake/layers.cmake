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
  list(FILTER sources EXCLUDE REGEX "(_test|/main|/module|/kernels/entry_points)\\.cc$")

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

# Builds libisoline-NAME.so from FOLDER/module.cc, for `layer` to load when it needs `library`. See
# src/base/module.h.
function(isoline_module name folder layer library)
  add_library(isoline-${name} MODULE ${folder}/module.cc)
  target_include_directories(isoline-${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(isoline-${name} PRIVATE fmt::fmt ${library})
  set_target_properties(isoline-${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BUILD_RPATH})
  add_dependencies(isoline_${layer} isoline-${name})
  install(TARGETS isoline-${name} DESTINATION ${ISOLINE_MODULE_DESTINATION})
endfunction()

include(GNUInstallDirs)
set(CMAKE_BUILD_RPATH ${CMAKE_BINARY_DIR}/modules)
if(SKBUILD)
  set(ISOLINE_MODULE_DESTINATION isoline)
else()
  set(ISOLINE_MODULE_DESTINATION ${CMAKE_INSTALL_LIBDIR}/isoline)
endif()
if(ISOLINE_SANITIZERS)  # A sanitizer calls dlopen for the program, and sees only the older tag.
  add_link_options(-Wl,--disable-new-dtags)
endif()
