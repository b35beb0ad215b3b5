# Builds by itself against an installed Tercel, or as a part of Tercel's own build.
cmake_minimum_required(VERSION 3.22)
project(tercel_examples LANGUAGES CXX)

if(NOT TARGET tercel::tercel)
  find_package(tercel REQUIRED)
endif()

foreach(example attention generate)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE tercel::tercel)
endforeach()
