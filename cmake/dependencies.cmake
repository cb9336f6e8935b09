find_package(Boost 1.81 CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt REQUIRED)
find_package(GIF 5 REQUIRED)
find_package(JPEG REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)

find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(spng REQUIRED IMPORTED_TARGET spng)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(webp REQUIRED IMPORTED_TARGET libwebpdemux libwebp)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)

option(ISOLINE_VIDEO "Decode video, if FFmpeg's headers are there" ON)
if(ISOLINE_VIDEO)
  pkg_check_modules(ffmpeg libavformat>=59 libavcodec libavutil libswscale)
endif()

option(ISOLINE_MPI "Run across machines, if Open MPI's headers are there" ON)
if(ISOLINE_MPI)
  pkg_check_modules(mpi ompi-c>=4)
endif()

# scripts/common.sh unpacks OpenXLA's wheel there.
find_path(ISOLINE_PJRT_HEADERS pjrt_c_api.h
          PATHS $ENV{XDG_CACHE_HOME} $ENV{HOME}/.cache
          PATH_SUFFIXES isoline/pjrt-0.0.1/xla_plugins/xla_cpu_pjrt/include
          DOC "The folder of pjrt_c_api.h. Without it, no accelerator can be used")

if(ISOLINE_TESTS)
  find_package(GTest REQUIRED)
  find_package(rapidcheck REQUIRED)
  enable_testing()
endif()
