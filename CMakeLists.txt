cmake_minimum_required(VERSION 3.18)
project(sennit LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

# Exactness: the compiler may not fuse a multiplication and an addition on its own.
set(SENNIT_OPTIONS -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)

file(GLOB RUNTIME_SOURCES CONFIGURE_DEPENDS csrc/runtime/*.cpp)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/kernels/*.cpp)
add_library(sennit_core STATIC ${RUNTIME_SOURCES})
target_include_directories(sennit_core PUBLIC csrc)
target_compile_options(sennit_core PUBLIC ${SENNIT_OPTIONS})
target_link_libraries(sennit_core PUBLIC Threads::Threads)

# Compiles every kernel into the namespace `name`. Further arguments are the compiler's target flags.
function(add_instruction_set name header lanes)
  add_library(kernels_${name} OBJECT ${KERNEL_SOURCES})
  target_include_directories(kernels_${name} PRIVATE csrc)
  target_compile_definitions(kernels_${name} PRIVATE
    SENNIT_ISA=${name} SENNIT_TARGET="simd/${header}" SENNIT_LANES=${lanes})
  target_compile_options(kernels_${name} PRIVATE ${SENNIT_OPTIONS} ${ARGN})
  target_sources(sennit_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_instruction_set(portable portable.h 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2.h 8 ${AVX2})
  add_instruction_set(avx512 avx512.h 16 ${AVX512})
  add_instruction_set(avx512_bf16 avx512.h 16 ${AVX512} -mavx512bf16)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
file(GLOB BINDING_SOURCES CONFIGURE_DEPENDS csrc/bindings/*.cpp)
nanobind_add_module(_native NOSTRIP ${BINDING_SOURCES})
target_link_libraries(_native PRIVATE sennit_core)
install(TARGETS _native LIBRARY DESTINATION sennit)
