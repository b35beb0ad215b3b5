# libFuzzer's programs. Each is also a short, seeded test.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "The fuzzers need Clang: set CXX=clang++")
endif()
target_compile_options(tercel PRIVATE -fsanitize=fuzzer-no-link
                                      -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/unguided.txt)

function(tercel_fuzzer parser longest)
  add_executable(fuzz_${parser} ${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE tercel_test_support)
  target_compile_options(fuzz_${parser} PRIVATE -O0)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  file(GLOB seeds CONFIGURE_DEPENDS seeds/${parser}/*)
  list(JOIN seeds "," seeds)
  add_test(NAME fuzz-${parser} COMMAND fuzz_${parser} -seed=1 -runs=2000 -max_len=${longest} -len_control=0
                                       -print_funcs=0 -verbosity=0 -seed_inputs=${seeds})
endfunction()

tercel_fuzzer(configs 2048)
tercel_fuzzer(gguf 4096)
tercel_fuzzer(layouts 64)
tercel_fuzzer(safetensors 512)
tercel_fuzzer(tool_calls 256)
