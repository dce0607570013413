# The CPU core: a plain shared library, linked to neither Python nor PyTorch.
cmake_minimum_required(VERSION 3.20)
project(kbit LANGUAGES NONE)

# Acts on KBIT_AS_BITSANDBYTES when the interpreter starts.
install(FILES src/kbit-as-bitsandbytes.pth DESTINATION .)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No GCC or Clang: kbit will use its slower PyTorch reference on the CPU.")
  return()
endif()
enable_language(CXX)

set(source src/kbit/kernels/cpu/csrc)
add_library(core MODULE ${source}/api.cpp ${source}/portable.cpp)
set_target_properties(core PROPERTIES PREFIX "_" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
target_compile_features(core PRIVATE cxx_std_17)
# Contracting a * b + c would round nested scales differently from the reference.
target_compile_options(core PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-exceptions)

option(KBIT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(KBIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(core PRIVATE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(core PRIVATE ${sanitizers})
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  target_sources(core PRIVATE ${source}/avx2.cpp ${source}/avx512bw.cpp ${source}/avx512.cpp)
  target_compile_definitions(core PRIVATE KBIT_X86)
  set_source_files_properties(${source}/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(avx512 "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c;-mprefer-vector-width=512")
  set_source_files_properties(${source}/avx512bw.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(${source}/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vbmi;-mavx512vnni")
endif()

install(TARGETS core LIBRARY DESTINATION kbit/kernels/cpu)
