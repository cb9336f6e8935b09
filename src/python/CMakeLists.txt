execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS module.cc)
target_link_libraries(_native PRIVATE isoline_library isoline_cli)  # For the `isoline` command.
# Our warnings are for our own code.
set_target_properties(nanobind-static PROPERTIES COMPILE_WARNING_AS_ERROR OFF)
target_compile_options(nanobind-static PRIVATE -w)

if(SKBUILD)
  set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS _native LIBRARY DESTINATION isoline)
  return()
endif()

# Makes build/PRESET/python a place to import the package from.
set(package ${CMAKE_BINARY_DIR}/python/isoline)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/isoline/*)
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  if(NOT name STREQUAL "__pycache__")
    file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
  endif()
endforeach()
