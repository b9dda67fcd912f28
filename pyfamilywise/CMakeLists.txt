cmake_minimum_required(VERSION 3.26)
project(pyfamilywise LANGUAGES CXX)

option(SANITIZE "Build with AddressSanitizer and UBSan" OFF)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

if(MSVC) # The package is told, so that it can tell this case from a build that went missing.
  message(STATUS "MSVC lacks the kernels' vector extensions: pure PyTorch will serve the CPU")
  file(WRITE ${CMAKE_BINARY_DIR}/_not_built.py "# The compiler could not build the kernels.\n")
  install(FILES ${CMAKE_BINARY_DIR}/_not_built.py DESTINATION pyfamilywise/_backends/cpu)
  return()
endif()

# The kernels run on torch's OpenMP runtime, which on Linux is GNU's. On macOS torch bundles another,
# and loading a second one aborts, so there they run on one thread.
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang|IntelLLVM" AND LINUX)
  add_compile_definitions(CALL_GOMP) # Their -fopenmp would bring in a runtime of their own.
  link_libraries(gomp)
elseif(NOT APPLE)
  find_package(OpenMP REQUIRED)
endif()
file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS csrc/*.cpp)

# One module per instruction set. In a single module the linker could keep the AVX-512 copy of an
# inline function and call it on a processor that lacks AVX-512.
function(add_kernels name)
  Python_add_library(${name} MODULE USE_SABI 3.11 WITH_SOABI ${SOURCES})
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)
  target_compile_definitions(${name} PRIVATE MODULE_INIT=PyInit_${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -fno-math-errno -fno-trapping-math ${ARGN})
  target_link_libraries(${name} PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  if(SANITIZE)
    target_compile_options(${name} PRIVATE -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${name} DESTINATION pyfamilywise/_backends/cpu)
endfunction()

add_kernels(_default)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mpopcnt)
  add_kernels(_avx2 ${AVX2})
  add_kernels(_avx512 ${AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
endif()
