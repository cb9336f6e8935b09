# The digest program on the source of the AVX-512 kernels, whose instructions QEMU does not have.
find_path(SIMDE_FOLDER simde/x86/avx512.h REQUIRED)

add_executable(digest_simulated dispatch.cc)
target_link_libraries(digest_simulated PRIVATE digest_main -Wl,--allow-multiple-definition)

set(features_avx512 "")
set(features_avx512_vnni ISOLINE_SIMULATE_VNNI)
set(features_avx512_bf16 ISOLINE_SIMULATE_VNNI ISOLINE_SIMULATE_BF16)
set(features_avx512_amx ISOLINE_SIMULATE_VNNI ISOLINE_SIMULATE_AMX)
set(sets "")
foreach(isa avx512 avx512_vnni avx512_bf16 avx512_amx)
  set(target simulated_${isa})
  add_library(${target} OBJECT ${PROJECT_SOURCE_DIR}/src/backends/cpu/kernels/entry_points.cc)
  # Unrolled and inlined, these would take minutes to compile.
  target_compile_options(${target} PRIVATE -Og -Wno-psabi)
  target_compile_definitions(${target} PRIVATE ISOLINE_ISA=${target} ${features_${isa}}
    ISOLINE_VECTOR_LAYER="backends/cpu/kernels/vec_avx512.h")
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/src ${SIMDE_FOLDER})
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(digest_simulated PRIVATE ${target})
  list(APPEND sets ${target})
endforeach()

add_digest_test(avx512 "${sets}" $<TARGET_FILE:digest_simulated>)
