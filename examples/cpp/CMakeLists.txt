cmake_minimum_required(VERSION 3.25)
project(chat LANGUAGES CXX)

find_package(isoline REQUIRED)
add_executable(chat chat.cc)
target_link_libraries(chat PRIVATE isoline::isoline)
