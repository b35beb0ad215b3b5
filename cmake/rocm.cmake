# Finds ROCm, at ROCM_PATH or /opt/rocm, and settles TERCEL_ROCM.
find_path(TERCEL_ROCM_ROOT include/hip/hip_runtime.h HINTS ENV ROCM_PATH PATHS /opt/rocm /usr NO_DEFAULT_PATH)

if(TERCEL_ROCM STREQUAL "AUTO")
  set(TERCEL_ROCM OFF)
  if(EXISTS /dev/kfd AND TERCEL_ROCM_ROOT)
    set(TERCEL_ROCM ON)
  elseif(EXISTS /dev/kfd)
    message(WARNING "There is an AMD GPU but no ROCm, so it is not used. Install ROCm, or set ROCM_PATH.")
  endif()
endif()
if(NOT TERCEL_ROCM)
  return()
endif()
if(NOT TERCEL_ROCM_ROOT)
  message(FATAL_ERROR "The ROCm back end needs ROCm 6.0 or later, in /opt/rocm or at ROCM_PATH")
endif()

find_program(CMAKE_HIP_COMPILER NAMES $ENV{HIPCXX} clang++ HINTS ${TERCEL_ROCM_ROOT}
             PATH_SUFFIXES llvm/bin lib/llvm/bin REQUIRED)
# An older compiler does not know the newest targets.
execute_process(COMMAND ${CMAKE_HIP_COMPILER} --target=amdgcn --print-supported-cpus
                OUTPUT_VARIABLE known_targets ERROR_VARIABLE known_targets)
foreach(target IN LISTS TERCEL_ROCM_TARGETS)
  if(NOT known_targets MATCHES "${target}\n")
    message(STATUS "This ROCm cannot compile for ${target}")
    list(REMOVE_ITEM TERCEL_ROCM_TARGETS ${target})
  endif()
endforeach()
if(NOT TERCEL_ROCM_TARGETS)
  message(FATAL_ERROR "${CMAKE_HIP_COMPILER} knows none of TERCEL_ROCM_TARGETS")
endif()

list(GET TERCEL_ROCM_TARGETS 0 CMAKE_HIP_ARCHITECTURES)
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${TERCEL_ROCM_ROOT})
string(APPEND CMAKE_HIP_FLAGS_INIT " --rocm-path=${TERCEL_ROCM_ROOT} -Wno-unused-command-line-argument")
if(EXISTS ${TERCEL_ROCM_ROOT}/lib/amdgcn/bitcode) # conda-forge's layout, whose runtime brings its own libstdc++
  string(APPEND CMAKE_HIP_FLAGS_INIT " --rocm-device-lib-path=${TERCEL_ROCM_ROOT}/lib/amdgcn/bitcode"
         " -isystem ${TERCEL_ROCM_ROOT}/include -L${TERCEL_ROCM_ROOT}/lib -Wl,-rpath,${TERCEL_ROCM_ROOT}/lib")
endif()
enable_language(HIP)
if(NOT CMAKE_HIP_COMPILER_ID STREQUAL "Clang") # CMake would carry on, without optimizing
  message(FATAL_ERROR "${CMAKE_HIP_COMPILER} cannot build a HIP program with the ROCm in ${TERCEL_ROCM_ROOT}")
endif()
set(CMAKE_HIP_STANDARD 20)
set(CMAKE_HIP_EXTENSIONS OFF)
