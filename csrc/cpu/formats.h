// How rows and weights are laid out for a multiply instruction.
//
// A word has the size of a sum, and holds one, two or four channels. An instruction multiplies a
// word of a row by a vector of weights' words, and adds each word's products to its sum.
#pragma once

#include "parallel.h"

namespace sparseconv {

// In both formats of bytes a row has a scale of its own, and is integer multiples of it: 0 to 255,
// or -127 to 127 if it has a negative number. Its header is that scale, negated in the second case.
// The instruction takes one of the two ranges, so the other is stored shifted by 128. A panel's
// header is the sums to start from, which undo the shift: a row of them for each case.
enum class Format {
  kExact,        // one number
  kRounded,      // one float that has a bfloat16's value
  kPairs,        // two bfloat16
  kBytes,        // four bytes, a row's unsigned and a weight's signed
  kSignedBytes,  // four bytes, all signed
};

constexpr bool has_bytes(Format format) { return format >= Format::kBytes; }

constexpr i64 word_channels(Format format) {
  return has_bytes(format) ? 4 : format == Format::kPairs ? 2 : 1;
}

constexpr i64 row_header(Format format) { return has_bytes(format) ? 1 : 0; }
constexpr i64 panel_header(Format format) { return has_bytes(format) ? 2 : 0; }

// The words that so many channels fill, and those of a row or a panel with its header.
constexpr i64 depth_of(i64 channels, Format format) {
  return divide_up(channels, word_channels(format));
}
constexpr i64 encoded_width(i64 channels, Format format) {
  return row_header(format) + depth_of(channels, format);
}
constexpr i64 panel_height(i64 channels, Format format) {
  return panel_header(format) + depth_of(channels, format);
}

// A row of bytes fills a vector of floats at least, and its products cannot overflow an int32.
constexpr i64 kMinByteChannels = 16, kMaxByteChannels = 1 << 15;

}  // namespace sparseconv
