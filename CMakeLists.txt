cmake_minimum_required(VERSION 3.25)
project(isoline VERSION 0.1.0 LANGUAGES CXX)

option(ISOLINE_TESTS "Build the tests" OFF)
set(ISOLINE_SANITIZERS "" CACHE STRING "Value of -fsanitize, such as address,undefined")

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/layers.cmake)

add_subdirectory(src)
if(ISOLINE_TESTS)
  add_subdirectory(tests)
endif()
