include(${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/kernels.cmake)

isoline_layer(base LIBRARIES OpenSSL::Crypto PkgConfig::hwloc spdlog::spdlog)
target_link_libraries(isoline_base PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
set_property(SOURCE base/version.cc PROPERTY COMPILE_DEFINITIONS
             ISOLINE_VERSION="${PROJECT_VERSION}")

isoline_layer(checkpoint ABOVE base LIBRARIES CURL::libcurl OpenSSL::Crypto PkgConfig::pcre2
              PkgConfig::xxhash PkgConfig::zip)
isoline_layer(text ABOVE base LIBRARIES PkgConfig::pcre2 PkgConfig::utf8proc)
isoline_layer(media ABOVE base LIBRARIES CURL::libcurl GIF::GIF JPEG::JPEG PkgConfig::spng
              PkgConfig::webp ${CMAKE_DL_LIBS})
if(ISOLINE_VIDEO AND ffmpeg_FOUND)
  set_source_files_properties(media/video.cc PROPERTIES COMPILE_DEFINITIONS ISOLINE_HAS_FFMPEG
                              INCLUDE_DIRECTORIES "${ffmpeg_INCLUDE_DIRS}")
endif()
isoline_layer(graph ABOVE checkpoint)
isoline_layer(models ABOVE graph)
isoline_layer(collective ABOVE base LIBRARIES ${CMAKE_DL_LIBS})
if(ISOLINE_MPI AND mpi_FOUND)
  set_source_files_properties(collective/world.cc PROPERTIES COMPILE_DEFINITIONS ISOLINE_HAS_MPI
                              INCLUDE_DIRECTORIES "${mpi_INCLUDE_DIRS}")
endif()
isoline_layer(backend FOLDER backends/interface ABOVE graph)
isoline_layer(reference FOLDER backends/reference ABOVE backend)
isoline_layer(cpu FOLDER backends/cpu ABOVE backend collective)
isoline_add_kernels(isoline_cpu)
isoline_layer(sharded FOLDER backends/sharded ABOVE backend collective)
isoline_layer(pjrt FOLDER backends/pjrt ABOVE backend collective LIBRARIES PkgConfig::xxhash
              ${CMAKE_DL_LIBS})
if(ISOLINE_PJRT_HEADERS)
  set_source_files_properties(backends/pjrt/device/client.cc PROPERTIES COMPILE_DEFINITIONS
                              ISOLINE_HAS_PJRT COMPILE_OPTIONS "-isystem;${ISOLINE_PJRT_HEADERS}")
endif()
isoline_layer(artifact ABOVE cpu LIBRARIES PkgConfig::xxhash)
isoline_layer(verify ABOVE reference)
isoline_layer(measure ABOVE cpu)
isoline_layer(engine ABOVE text media models verify artifact sharded pjrt)
isoline_layer(server ABOVE engine LIBRARIES Boost::headers OpenSSL::SSL PkgConfig::prometheus)
isoline_embed(isoline_server server/page)
isoline_layer(cli ABOVE server measure LIBRARIES PkgConfig::yaml)
isoline_layer(library ABOVE cli)

foreach(layer base checkpoint media graph cpu)
  target_compile_options(isoline_${layer} PRIVATE ${ISOLINE_VECTORIZE})
endforeach()

add_executable(isoline cli/main.cc)
target_link_libraries(isoline PRIVATE isoline_cli)

if(SKBUILD OR (ISOLINE_TESTS AND NOT ISOLINE_SANITIZERS))
  add_subdirectory(python)
endif()
if(NOT SKBUILD AND NOT ISOLINE_SANITIZERS)
  add_library(isoline_shared SHARED library/main.cc)
  target_link_libraries(isoline_shared PRIVATE isoline_library)
  target_include_directories(isoline_shared PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  include(${PROJECT_SOURCE_DIR}/cmake/install.cmake)
endif()
