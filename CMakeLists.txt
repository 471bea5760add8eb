cmake_minimum_required(VERSION 3.18)
project(varattn LANGUAGES CXX)

option(VARATTN_CPU "Build the CPU kernel, which is a Python module" ON)
option(VARATTN_CUDA "Compile a sample of the CUDA kernels with nvcc" OFF)
option(VARATTN_OPENMP "Share OpenMP's threads with torch where the compiler has it" ON)
option(VARATTN_SANITIZE "Build it with AddressSanitizer and UBSan" OFF)
option(VARATTN_RUNNER "Build it as a test program that needs no Python, for an emulator" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(VARATTN_CUDA)
  add_subdirectory(csrc/cuda)
endif()
if(NOT VARATTN_CPU)
  return()
endif()

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The CPU kernel uses the vector extensions of GCC and Clang; "
                      "this compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)

if(VARATTN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
  # Neither sees a read of an unset local. A fixed wild value makes it fail every time, not by luck.
  add_compile_options($<$<VERSION_GREATER_EQUAL:$<CXX_COMPILER_VERSION>,12>:-ftrivial-auto-var-init=pattern>)
endif()

if(VARATTN_RUNNER)
  add_executable(_cpu tests/backends/cpu/native/runner.cpp)
  target_include_directories(_cpu PRIVATE csrc/cpu)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/binding.cpp)
endif()
find_package(Threads REQUIRED)
target_sources(_cpu PRIVATE csrc/cpu/dispatch.cpp csrc/cpu/schedule.cpp)
target_link_libraries(_cpu PRIVATE Threads::Threads)

# On macOS a second OpenMP runtime beside torch's own aborts the process.
if(VARATTN_OPENMP AND NOT APPLE)
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

# One copy of the kernel for each instruction set. dispatch.cpp picks among them at run time.
function(add_kernel name)
  add_library(kernel_${name} OBJECT csrc/cpu/kernel.cpp)
  target_compile_definitions(kernel_${name} PRIVATE VARATTN_ISA=${name})
  target_compile_options(kernel_${name} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE kernel_${name})
endfunction()

add_kernel(portable -DVARATTN_MODELS_PAIRS)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #ifndef __x86_64__
  #error
  #endif
  int main() {}" VARATTN_TARGETS_X86)
if(VARATTN_TARGETS_X86)
  add_kernel(avx2 -mavx2 -mfma -mf16c)
  add_kernel(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  target_compile_definitions(_cpu PRIVATE VARATTN_X86_KERNELS)
  check_cxx_source_compiles([[
    int main() {
      asm("vdpbf16ps %zmm2, %zmm1, %zmm0");
      return __builtin_cpu_supports("avx512bf16");
    }]] VARATTN_KNOWS_AVX512_BF16)
  if(VARATTN_KNOWS_AVX512_BF16)
    target_compile_definitions(kernel_avx512 PRIVATE VARATTN_HAS_PAIRS)
    target_compile_definitions(_cpu PRIVATE VARATTN_HAS_PAIRS)
  endif()
endif()
