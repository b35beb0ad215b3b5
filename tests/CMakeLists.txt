tercel_require(GTest "libgtest-dev libgmock-dev")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/*.cpp ${PROJECT_SOURCE_DIR}/src/backends/gpu/plan*.cpp)
add_executable(tercel_tests ${sources})
target_include_directories(tercel_tests PRIVATE cpp)
target_link_libraries(tercel_tests PRIVATE tercel tercel_internals GTest::gmock_main ${CMAKE_DL_LIBS})
target_compile_definitions(tercel_tests PRIVATE TERCEL_GOLDEN="${PROJECT_SOURCE_DIR}/../shared/golden")
target_compile_options(tercel_tests PRIVATE -O1) # compiles sooner, and the work is in the library

# GoogleTest deals the tests out among these.
cmake_host_system_information(RESULT shards QUERY NUMBER_OF_LOGICAL_CORES)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME shard-${shard} COMMAND tercel_tests --gtest_brief=1)
  set_tests_properties(shard-${shard} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()

# The CPU's kernels again, as lesser processors run them.
if(TERCEL_CPU AND NOT TERCEL_SANITIZE)
  foreach(without dot avx512 avx512,dot)
    add_test(NAME cpu-without-${without} COMMAND tercel_tests --gtest_brief=1 --gtest_filter=*/cpu*:Cpu*)
    set_tests_properties(cpu-without-${without} PROPERTIES ENVIRONMENT TERCEL_CPU_WITHOUT=${without})
  endforeach()
endif()
