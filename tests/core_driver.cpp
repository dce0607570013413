// Loads a build of the C++ core, and makes the calls that remote_core.py sends to standard input.
//
// A call is the instruction set's name, the kernel's index in `Kernels`, the number of threads,
// blocks of memory of which the first has the arguments, and the places in them that hold
// addresses. The answer is the kernel's result and the blocks. Without blocks, it is whether the
// kernel exists.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <string>
#include <vector>

#include "../src/kbit/kernels/cpu/csrc/api.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

// The 8 bytes at `at` in block `holder` point to byte `offset` of block `target`.
struct Link {
  int64_t holder, at, target, offset;
};

struct Share {
  kbit::RangeFunction function;
  int64_t begin, end;
  void* context;
};

int64_t threads;

int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, kbit::RangeFunction function,
                     void* context) {
  const int64_t size = std::max(grain, (end - begin + threads - 1) / threads);
  std::vector<Share> shares;
  for (; begin < end; begin += size)
    shares.push_back({function, begin, std::min(begin + size, end), context});
  const auto run = [](void* given) -> void* {
    const Share& share = *static_cast<Share*>(given);
    share.function(share.begin, share.end, share.context);
    return nullptr;
  };
  // As in PyTorch, the calling thread takes the first share.
  std::vector<pthread_t> others(shares.size() - 1);
  for (size_t i = 0; i < others.size(); i++)
    if (pthread_create(&others[i], nullptr, run, &shares[i + 1])) abort();
  run(&shares[0]);
  for (pthread_t other : others) pthread_join(other, nullptr);
  return 0;
}

void* exported(const char* library, const char* name) {
#ifdef _WIN32
  void* const found = reinterpret_cast<void*>(GetProcAddress(LoadLibraryA(library), name));
#else
  void* const found = dlsym(dlopen(library, RTLD_NOW), name);
#endif
  if (!found) fprintf(stderr, "cannot load %s from %s\n", name, library), exit(1);
  return found;
}

void receive(void* to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

template <class T>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

std::vector<char> receive_bytes() {
  std::vector<char> bytes(receive<int64_t>());
  receive(bytes.data(), bytes.size());
  return bytes;
}

using Kernel = bool (*)(const void*);

bool call(Kernel kernel, std::vector<std::vector<char>>& blocks, const std::vector<Link>& links) {
  std::vector<uint64_t> originals(links.size());
  const auto place = [&](size_t i) { return blocks[links[i].holder].data() + links[i].at; };
  for (size_t i = 0; i < links.size(); i++) {
    const char* const address = blocks[links[i].target].data() + links[i].offset;
    memcpy(&originals[i], place(i), 8), memcpy(place(i), &address, 8);
  }
  const bool succeeded = kernel(blocks[0].data());
  // An output that is not yet written may look as if it held addresses.
  for (size_t i = 0; i < links.size(); i++) {
    const char* const address = blocks[links[i].target].data() + links[i].offset;
    if (!memcmp(place(i), &address, 8)) memcpy(place(i), &originals[i], 8);
  }
  return succeeded;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return fprintf(stderr, "usage: driver CORE\n"), 2;
#ifdef _WIN32
  _setmode(_fileno(stdin), _O_BINARY), _setmode(_fileno(stdout), _O_BINARY);
#endif
  using Find = const Kernel* (*)(const char*);
  using SetPool = void (*)(kbit::ParallelFor);
  const auto kernels_of = reinterpret_cast<Find>(exported(arguments[1], "kbit_kernels"));
  reinterpret_cast<SetPool>(exported(arguments[1], "kbit_set_thread_pool"))(parallel_for);
  for (;;) {
    const std::vector<char> name = receive_bytes();
    const Kernel* const kernels = kernels_of(std::string(name.begin(), name.end()).c_str());
    const int64_t index = receive<int64_t>();
    threads = receive<int64_t>();
    std::vector<std::vector<char>> blocks(receive<int64_t>());
    for (auto& block : blocks) block = receive_bytes();
    std::vector<Link> links(receive<int64_t>());
    for (Link& link : links) link = receive<Link>();
    putchar(kernels && kernels[index] && (blocks.empty() || call(kernels[index], blocks, links)));
    for (const auto& block : blocks) fwrite(block.data(), 1, block.size(), stdout);
    fflush(stdout);
  }
}
