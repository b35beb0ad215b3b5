# Builds by itself against an installed Tercel, or as a part of Tercel's own build.
cmake_minimum_required(VERSION 3.22)
project(tercel_examples LANGUAGES CXX)

if(NOT TARGET tercel::tercel)
  find_package(tercel REQUIRED)
endif()

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE tercel::tercel)
