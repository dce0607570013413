# The CPU core: a plain shared library, linked to neither Python nor PyTorch.
cmake_minimum_required(VERSION 3.20)
project(kbit LANGUAGES NONE)

# Acts on KBIT_AS_BITSANDBYTES when the interpreter starts.
install(FILES src/kbit-as-bitsandbytes.pth DESTINATION .)

string(CONCAT without_core
  "No GCC or Clang can build kbit's C++ core here, so kbit will use its PyTorch reference on the CPU. "
  "Everything works, but these are slower there: matmuls, above all in generation; quantizing and "
  "dequantizing; optimizer steps; and kbit.optimize. GPUs are not affected. For the core, install "
  "GCC or Clang (on Windows, a MinGW-w64 build of either), name it in CXX, and reinstall kbit.")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "${without_core}")
  return()
endif()
enable_language(CXX)

# The compiler is asked, since it may not build for the processor that it runs on.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" KBIT_X86)
check_cxx_symbol_exists(__AARCH64EL__ "" KBIT_ARM)

if(WIN32 AND KBIT_X86 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # There, GCC spills wide registers with aligned moves, to a stack that it has not aligned.
  set(unaligned_moves -Wa,-muse-unaligned-vector-move)
endif()

# The core needs C++17 and GCC's vector extensions. Where Clang stands in for MSVC, it lacks the
# runtime library that tells a processor's features.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag("-std=gnu++17 ${unaligned_moves}" KBIT_TAKES_FLAGS)
if(NOT KBIT_TAKES_FLAGS OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM"
   OR CMAKE_CXX_SIMULATE_ID STREQUAL "MSVC")
  message(WARNING "${without_core}")
  return()
endif()

set(source src/kbit/kernels/cpu/csrc)
add_library(core MODULE ${source}/api.cpp ${source}/portable.cpp)
# It is named like an extension module, so that Python's finders locate it.
set_target_properties(core PROPERTIES PREFIX "_" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
if(WIN32)
  set_target_properties(core PROPERTIES SUFFIX ".pyd")
  target_link_options(core PRIVATE -static)  # Python would not find the compiler's own DLLs
endif()
target_compile_features(core PRIVATE cxx_std_17)
# Contracting a * b + c would round nested scales differently from the reference.
target_compile_options(core PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-exceptions)

option(KBIT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(KBIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(core PRIVATE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(core PRIVATE ${sanitizers})
endif()

if(KBIT_X86)
  target_sources(core PRIVATE ${source}/avx2.cpp ${source}/avx512bw.cpp ${source}/avx512.cpp)
  target_compile_definitions(core PRIVATE KBIT_X86)
  set_source_files_properties(${source}/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(avx512 "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c;-mprefer-vector-width=512")
  set_source_files_properties(${source}/avx512bw.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(${source}/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vbmi;-mavx512vnni")
  target_compile_options(core PRIVATE ${unaligned_moves})
elseif(KBIT_ARM)
  target_sources(core PRIVATE ${source}/neon.cpp)
  target_compile_definitions(core PRIVATE KBIT_ARM)
  # GCC's early scheduler moves all loads of a loop to its top, and then spills them.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  check_cxx_symbol_exists(__ARM_FEATURE_DOTPROD "" KBIT_HAS_DOT_PRODUCTS)
  if(NOT KBIT_HAS_DOT_PRODUCTS)  # Apple's default target has them, and more
    list(APPEND neon -march=armv8.2-a+dotprod)
  endif()
  set_source_files_properties(${source}/neon.cpp PROPERTIES COMPILE_OPTIONS "${neon}")
endif()

install(TARGETS core LIBRARY DESTINATION kbit/kernels/cpu)
