// The processor's multiply-add peak: twelve independent chains, with no memory in between.
typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

// Returns the number of floating-point operations done.
extern "C" double multiply_adds(int threads) {
  constexpr int kChains = 12, kRounds = 6'000'000;
  volatile Vector unknown = Vector{} + 0.5f;
#pragma omp parallel num_threads(threads)
  {
    const Vector factor = unknown, term = unknown;
    Vector chains[kChains], total = {};
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain) chains[chain] = factor * float(chain);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& chain : chains) chain = chain * factor + term;
    }
#pragma GCC unroll 12
    for (const Vector& chain : chains) total += chain;
    asm volatile("" : : "m"(total));  // Or none of it would be computed.
  }
  return 2.0 * threads * kRounds * kChains * (VECTOR_BYTES / sizeof(float));
}
