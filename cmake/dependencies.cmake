# Everything is looked for before anything is refused, so that one command installs all that is
# missing.
set(missing "")
macro(require_package apt_name name)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND missing ${apt_name})
  endif()
endmacro()
macro(require_module apt_name name)
  if(PkgConfig_FOUND)
    pkg_check_modules(${name} QUIET IMPORTED_TARGET ${ARGN})
  endif()
  if(NOT ${name}_FOUND)
    list(APPEND missing ${apt_name})
  endif()
endmacro()

find_package(Threads REQUIRED)
cmake_host_system_information(RESULT release QUERY DISTRIB_VERSION_CODENAME)
if(release STREQUAL "bookworm")  # Its usual Boost is too old.
  require_package(libboost1.81-dev Boost 1.81 CONFIG)
else()
  require_package(libboost-dev Boost 1.81 CONFIG)
endif()
require_package(libcurl4-openssl-dev CURL)
require_package(libfmt-dev fmt)
require_package(libgif-dev GIF 5)
require_package(libjpeg-dev JPEG)
require_package(libspdlog-dev spdlog)
require_package(libssl-dev OpenSSL)
require_package(nlohmann-json3-dev nlohmann_json 3.11)
require_package(pkg-config PkgConfig)
require_module(libavif-dev avif libavif>=0.11)
require_module(libheif-dev heif libheif>=1.15)
require_module(libhwloc-dev hwloc hwloc)
require_module(libopenjp2-7-dev openjp2 libopenjp2>=2.5)
require_module(libtiff-dev tiff libtiff-4)
require_module(libpcre2-dev pcre2 libpcre2-8>=10.40)
require_module(libspng-dev spng spng)
require_module(libutf8proc-dev utf8proc libutf8proc)
require_module(libwebp-dev webp libwebpdemux libwebp)
require_module(libxxhash-dev xxhash libxxhash)
require_module(libyaml-cpp-dev yaml yaml-cpp)
require_module(libzip-dev zip libzip)
require_module(prometheus-cpp-dev prometheus prometheus-cpp-core)
if(SKBUILD OR (ISOLINE_TESTS AND NOT ISOLINE_SANITIZERS))
  require_package(python3-dev Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Libraries are missing. On Debian or Ubuntu, run:\n"
                      " sudo apt-get install ${missing}")
endif()

# For a library that is loaded only when it is needed: its headers, and the name to load it by.
function(use_when_needed target name)
  list(GET ${name}_LINK_LIBRARIES 0 library)
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${library} OUTPUT_VARIABLE headers
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "SONAME +([^\n]+)" line "${headers}")
  target_compile_definitions(${target} PRIVATE ISOLINE_SONAME_${name}="${CMAKE_MATCH_1}")
  target_include_directories(${target} SYSTEM PRIVATE ${${name}_INCLUDE_DIRS})
endfunction()

option(ISOLINE_VIDEO "Decode video, if FFmpeg's headers are there" ON)
if(ISOLINE_VIDEO)
  pkg_check_modules(ffmpeg IMPORTED_TARGET libavformat>=59 libavcodec libavutil libswscale)
endif()

option(ISOLINE_MPI "Run across machines, if Open MPI's headers are there" ON)
if(ISOLINE_MPI)
  pkg_check_modules(mpi IMPORTED_TARGET ompi-c>=4)
endif()

# OpenXLA's wheel is among pip's build requirements, and scripts/common.sh unpacks it in the cache.
find_path(ISOLINE_PJRT_HEADERS pjrt_c_api.h
          PATHS $ENV{XDG_CACHE_HOME} $ENV{HOME}/.cache
          PATH_SUFFIXES isoline/pjrt-0.0.1/xla_plugins/xla_cpu_pjrt/include
                        xla_plugins/xla_cpu_pjrt/include
          DOC "The folder of pjrt_c_api.h. Without it, no accelerator can be used")

if(ISOLINE_TESTS)
  find_package(GTest REQUIRED)
  find_package(rapidcheck REQUIRED)
  enable_testing()
endif()
