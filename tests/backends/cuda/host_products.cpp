// Adds [rows, depth] times [depth, columns] to `sums`, rounding as a GPU does.
//
// Ordinary cores make one chain of multiply-adds, each rounded to nearest. Tensor cores add a few
// exact products at once, and round that sum towards zero.
extern "C" void multiply_add(const float* left, const float* right, float* sums, int rows,
                             int depth, int columns, int on_tensor_cores) {
  constexpr int kProducts = 4;  // The fewest that any tensor core adds at once.
  constexpr unsigned long long kFloatBits = ~0ull << 29;
  for (int row = 0; row < rows; ++row, left += depth, sums += columns) {
    for (int step = 0; step < depth; step += on_tensor_cores ? kProducts : 1) {
      const float* line = right + step * columns;
      for (int column = 0; column < columns; ++column) {
        double sum = sums[column] + double{left[step]} * line[column];
        if (on_tensor_cores) {
          for (int next = 1; next < kProducts; ++next) {
            sum += double{left[step + next]} * line[next * columns + column];
          }
          unsigned long long bits;
          __builtin_memcpy(&bits, &sum, sizeof bits);
          bits &= kFloatBits;
          __builtin_memcpy(&sum, &bits, sizeof bits);
        }
        sums[column] = static_cast<float>(sum);
      }
    }
  }
}
