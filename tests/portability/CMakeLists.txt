# The same bits on every CPU: on this one, and on others under qemu-user.
include(ExternalProject)

add_library(digest_main OBJECT digest.cc)
target_include_directories(digest_main PRIVATE ..)
target_link_libraries(digest_main PUBLIC isoline_engine)
add_executable(digest)
target_link_libraries(digest PRIVATE digest_main)

# `command` must run exactly the instruction sets `sets`, and get this CPU's digests with each.
function(add_digest_test name sets command)
  add_test(NAME same_bits_${name}
           COMMAND ${CMAKE_COMMAND} -DNATIVE=$<TARGET_FILE:digest> "-DOTHER=${command}"
                   "-DSETS=${sets}" ${ARGN}
                   -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/same_digests.cmake)
endfunction()

add_digest_test(native "" $<TARGET_FILE:digest>)

get_directory_property(kernel_targets DIRECTORY ${PROJECT_SOURCE_DIR}/src BUILDSYSTEM_TARGETS)
list(FILTER kernel_targets INCLUDE REGEX "^kernels_")
foreach(target IN LISTS kernel_targets)
  string(REPLACE kernels_ "" isa ${target})
  add_test(NAME own_symbols_${isa}
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                   -DOBJECT=$<TARGET_OBJECTS:${target}>
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/own_symbols.cmake)
endforeach()

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()

add_subdirectory(simulated)

find_program(QEMU_X86_64 qemu-x86_64 REQUIRED)
# QEMU 7 flushes float16 subnormals in the F16C instructions, which no processor does.
add_digest_test(haswell "portable;avx2"
                "${QEMU_X86_64};-cpu;Haswell,check=off;$<TARGET_FILE:digest>"
                "-DEXCEPT=(float16|subnormal)")
add_digest_test(nehalem "portable" "${QEMU_X86_64};-cpu;Nehalem;$<TARGET_FILE:digest>")

find_program(QEMU_AARCH64 qemu-aarch64 REQUIRED)
find_program(AARCH64_CXX aarch64-linux-gnu-g++ REQUIRED)
ExternalProject_Add(digest_aarch64
  SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/aarch64
  BINARY_DIR ${CMAKE_CURRENT_BINARY_DIR}/aarch64
  CMAKE_ARGS -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
             -DCMAKE_CXX_COMPILER=${AARCH64_CXX} -DCMAKE_BUILD_TYPE=Release
             -DCMAKE_COMPILE_WARNING_AS_ERROR=${CMAKE_COMPILE_WARNING_AS_ERROR}
  BUILD_ALWAYS ON
  INSTALL_COMMAND "")
# The Cortex-A53 has nothing beyond the first version of the architecture.
add_digest_test(aarch64 "portable;neon"
                "${QEMU_AARCH64};-cpu;cortex-a53;${CMAKE_CURRENT_BINARY_DIR}/aarch64/digest")
add_digest_test(aarch64_dot "portable;neon;neon_dot"
                "${QEMU_AARCH64};-cpu;cortex-a76;${CMAKE_CURRENT_BINARY_DIR}/aarch64/digest")
add_digest_test(aarch64_i8mm "portable;neon;neon_dot;neon_i8mm"
                "${QEMU_AARCH64};-cpu;max,sve=off;${CMAKE_CURRENT_BINARY_DIR}/aarch64/digest")
