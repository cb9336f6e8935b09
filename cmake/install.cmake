# What `cmake --install` and the Debian package hold.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set_target_properties(isoline_shared PROPERTIES OUTPUT_NAME isoline EXPORT_NAME isoline SOVERSION 0
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
target_compile_features(isoline_shared INTERFACE cxx_std_20)
install(TARGETS isoline)
install(TARGETS isoline_shared EXPORT isoline INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/isoline TYPE INCLUDE)

set(config ${CMAKE_INSTALL_LIBDIR}/cmake/isoline)
install(EXPORT isoline NAMESPACE isoline:: FILE isoline-config.cmake DESTINATION ${config})
write_basic_package_version_file(isoline-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/isoline-config-version.cmake DESTINATION ${config})

set(from ${PROJECT_SOURCE_DIR}/packaging)
set(share ${CMAKE_INSTALL_DATADIR})
install(FILES ${from}/isoline.bash DESTINATION ${share}/bash-completion/completions RENAME isoline)
install(FILES ${from}/isoline.zsh DESTINATION ${share}/zsh/vendor-completions RENAME _isoline)
install(FILES ${from}/isoline.fish DESTINATION ${share}/fish/vendor_completions.d)
install(FILES ${from}/isoline.service DESTINATION lib/systemd/system)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC RENAME copyright)
install(FILES ${from}/serve.yaml ${PROJECT_SOURCE_DIR}/docs/licences.md TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The isoline authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM inference engine and server for CPUs and GPUs")
set(CPACK_PACKAGE_DESCRIPTION "It takes vLLM's flags, and speaks OpenAI's and Anthropic's APIs.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
# These are loaded only when they are used.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "ffmpeg, openmpi-bin")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libavif16 | libavif15, libheif1, libopenjp2-7, libtiff6")
include(CPack)
