# The digest program on the source of the AVX-512 kernels, whose instructions QEMU does not have.
find_path(SIMDE_FOLDER simde/x86/avx512.h REQUIRED)

add_executable(digest_simulated dispatch.cc)
target_link_libraries(digest_simulated PRIVATE digest_main -Wl,--allow-multiple-definition)

set(features_avx512 "")
set(features_avx512_vnni ISOLINE_SIMULATE_VNNI)
set(features_avx512_bf16 ISOLINE_SIMULATE_VNNI ISOLINE_SIMULATE_BF16)
set(features_avx512_amx ISOLINE_SIMULATE_VNNI ISOLINE_SIMULATE_AMX)
set(features_avx512_amx_bf16 ${features_avx512_bf16} ISOLINE_SIMULATE_AMX ISOLINE_SIMULATE_AMX_BF16)
set(portable_sets avx512 avx512_vnni avx512_bf16 avx512_amx)
foreach(isa ${portable_sets} avx512_amx_bf16)
  set(target simulated_${isa})
  add_library(${target} OBJECT ${PROJECT_SOURCE_DIR}/src/backends/cpu/kernels/entry_points.cc)
  # Unrolled and inlined, these would take minutes to compile.
  target_compile_options(${target} PRIVATE -Og -Wno-psabi)
  target_compile_definitions(${target} PRIVATE ISOLINE_ISA=${target} ${features_${isa}}
    ISOLINE_VECTOR_LAYER="backends/cpu/kernels/vec_avx512.h")
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/src ${SIMDE_FOLDER})
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endforeach()

list(TRANSFORM portable_sets PREPEND simulated_)
target_link_libraries(digest_simulated PRIVATE ${portable_sets})
add_digest_test(avx512 "${portable_sets}" $<TARGET_FILE:digest_simulated>)

add_executable(amx_bf16_test amx_bf16_test.cc)
target_link_libraries(amx_bf16_test PRIVATE simulated_avx512_amx_bf16 isoline_cpu isoline_verify
                      isoline_test_support)
add_test(NAME amx_bf16 COMMAND amx_bf16_test)
