option(ISOLINE_JOIN_SOURCES "Compile the sources of a layer as one unit" ON)

# Adds to `target` the files that follow, which are under src/. Most of a file's compile time goes
# to the templates of fmt, nlohmann and the standard library, so the files of a layer share one
# unit. CMake's UNITY_BUILD would include them by absolute path, which ties ccache to one checkout.
function(isoline_add_sources target)
  if(NOT ISOLINE_JOIN_SOURCES)
    target_sources(${target} PRIVATE ${ARGN})
    return()
  endif()
  cmake_path(SET src NORMALIZE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src)
  set(text "")
  foreach(source IN LISTS ARGN)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${src})
    string(APPEND text "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  set(unit ${CMAKE_BINARY_DIR}/units/${target}.cc)
  file(CONFIGURE OUTPUT ${unit} CONTENT "${text}")
  target_sources(${target} PRIVATE ${unit})
endfunction()
