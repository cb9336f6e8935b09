# Checks that the command OTHER prints, for exactly the instruction sets SETS, the digests that the
# program NATIVE prints for its first. Without SETS, any sets will do. Digests whose names start
# with the pattern EXCEPT are not compared.
cmake_minimum_required(VERSION 3.25)

execute_process(COMMAND ${NATIVE} OUTPUT_VARIABLE native COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${OTHER} OUTPUT_VARIABLE actual COMMAND_ERROR_IS_FATAL ANY)
if(EXCEPT)
  string(REGEX REPLACE " ${EXCEPT}[^ \n]*" "" native "${native}")
  string(REGEX REPLACE " ${EXCEPT}[^ \n]*" "" actual "${actual}")
endif()
if(NOT native MATCHES "^portable( [^\n]+\n)")
  message(FATAL_ERROR "No digests in: ${native}")
endif()
set(digests "${CMAKE_MATCH_1}")

if(NOT SETS)
  string(REGEX REPLACE " [^\n]+\n" ";" SETS "${actual}")
endif()
set(expected "")
foreach(name ${SETS})
  string(APPEND expected "${name}${digests}")
endforeach()
if(NOT actual STREQUAL expected)
  message(FATAL_ERROR "Expected:\n${expected}Got:\n${actual}")
endif()
