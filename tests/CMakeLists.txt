# What every unit test program links: GoogleTest's main, RapidCheck, and the headers in support/.
add_library(isoline_test_support INTERFACE)
target_include_directories(isoline_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(isoline_test_support INTERFACE GTest::gmock GTest::gtest_main rapidcheck)
