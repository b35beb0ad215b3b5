# One host side and one set of kernels, built into a module for each target.
file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cu)

add_library(tercel_gpu_host OBJECT EXCLUDE_FROM_ALL ${host_sources})
target_link_libraries(tercel_gpu_host PUBLIC tercel tercel_internals)
set_target_properties(tercel_gpu_host PROPERTIES CXX_VISIBILITY_PRESET hidden)

function(tercel_gpu_module name)
  add_library(${name} MODULE ${kernel_sources} ${ARGN})
  target_link_libraries(${name} PRIVATE tercel_gpu_host)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
endfunction()

if(TERCEL_CUDA)
  # Ampere's machine code also serves Ada, and the driver compiles its PTX for any later card.
  set(TERCEL_CUDA_CODE "arch=compute_80,code=[sm_80,compute_80]" "arch=compute_90a,code=sm_90a"
      CACHE STRING "What nvcc generates")
  list(TRANSFORM TERCEL_CUDA_CODE PREPEND -gencode= OUTPUT_VARIABLE cuda_options)
  list(APPEND cuda_options -std=c++20 --expt-relaxed-constexpr -lineinfo)
  if(TERCEL_STRICT)
    list(APPEND cuda_options -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  endif()
  tercel_gpu_module(tercel_cuda arch/cuda_runtime.cpp)
  target_compile_options(tercel_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
  target_link_libraries(tercel_cuda PRIVATE CUDA::cudart_static)
endif()

if(TERCEL_EMULATOR)
  add_subdirectory(arch)
endif()
