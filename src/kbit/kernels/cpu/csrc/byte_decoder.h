// For registers too small to hold a table, over the look_up of the including file.
#pragma once

namespace kbit {
namespace {

// Looks bytes up in a table of 256 floats.
class ByteDecoder {
 public:
  explicit ByteDecoder(const float* codebook) : codebook_(codebook) {}

  void decode(const uint8_t* codes, Vec (&values)[4]) const {
    for (int v = 0; v < 4; v++) values[v] = look_up(codebook_, codes + v * kLanes);
  }

 private:
  const float* codebook_;
};

}  // namespace
}  // namespace kbit
