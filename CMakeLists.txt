cmake_minimum_required(VERSION 3.25)
find_program(ISOLINE_COMPILER NAMES c++ g++ clang++)
if(NOT ISOLINE_COMPILER AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  message(FATAL_ERROR "A compiler is missing. On Debian or Ubuntu, run:\n sudo apt-get install g++")
endif()
project(isoline VERSION 0.2.0 LANGUAGES CXX)

option(ISOLINE_TESTS "Build the tests" OFF)
set(ISOLINE_SANITIZERS "" CACHE STRING "Value of -fsanitize, such as address,undefined")

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/layers.cmake)
include(cmake/units.cmake)

add_subdirectory(src)
if(ISOLINE_TESTS)
  add_subdirectory(tests)
endif()
