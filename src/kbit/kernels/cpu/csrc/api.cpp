#include "api.h"

#include <string.h>

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/mman.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

kbit::ParallelFor kbit::thread_pool = nullptr;

void kbit::prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t at = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (at + kPage - 1) & -kPage, last = (at + bytes) & -kPage;
  // It is only advice, so a refusal does not matter.
  if (start && first + kPage < last)
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

#ifdef KBIT_ARM
// A program may not ask an Arm processor itself, so it asks the system.
static bool has_dot_products() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  int found = 0;
  size_t size = sizeof found;
  return !sysctlbyname("hw.optional.arm.FEAT_DotProd", &found, &size, nullptr, 0) && found;
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#else
  return false;
#endif
}
#endif

int kbit_interface_version() { return 6; }

const kbit::Kernels* kbit_kernels(const char* instruction_set) {
#ifdef KBIT_X86
  // Every processor with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512bw = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
  const bool avx512 =
      avx512bw && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
  if (avx512 && !strcmp(instruction_set, "avx512")) return &kbit::avx512_kernels;
  if (avx512bw && !strcmp(instruction_set, "avx512bw")) return &kbit::avx512bw_kernels;
  if (avx2 && !strcmp(instruction_set, "avx2")) return &kbit::avx2_kernels;
#endif
#ifdef KBIT_ARM
  if (has_dot_products() && !strcmp(instruction_set, "neon")) return &kbit::neon_kernels;
#endif
  return strcmp(instruction_set, "portable") ? nullptr : &kbit::portable_kernels;
}

void kbit_set_thread_pool(kbit::ParallelFor pool) { kbit::thread_pool = pool; }
