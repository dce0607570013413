#include "api.h"

#include <string.h>

kbit::ParallelFor kbit::thread_pool = nullptr;

const kbit::Kernels* kbit_kernels(const char* instruction_set) {
#ifdef KBIT_AVX2
  // Every processor with AVX2 and FMA has F16C too.
  if (!strcmp(instruction_set, "avx2") && __builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma")) {
    return &kbit::avx2_kernels;
  }
#endif
  return strcmp(instruction_set, "portable") ? nullptr : &kbit::portable_kernels;
}

void kbit_set_thread_pool(kbit::ParallelFor pool) { kbit::thread_pool = pool; }
