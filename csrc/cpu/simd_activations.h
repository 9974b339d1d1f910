// SiLU and both forms of GELU, on vectors. Included as simd_vectors.h is.
//
// Each is `x` times a probability, which is found from its smaller tail so that nothing overflows.
// As in torch, infinity stays infinity, and its negative gives NaN.
#pragma once

#include "simd_vectors.h"

namespace sparseconv {
namespace {

// With t = 4 / (4 + x), the standard normal distribution's tail beyond x >= 0 is
// exp(-x^2 / 2) * t * P(2t - 1). These are P's coefficients from the highest power down, by
// Chebyshev interpolation on [-1, 1]. P is above 0.09, and they are within 1.1e-8 and 1.3e-17 of
// it.
constexpr float kNormalTail32[] = {
    4.0654079e-05f,  3.2335031e-05f, -3.9393802e-04f, -8.6904912e-04f, 1.8803139e-03f,
    1.50988284e-02f, 4.6631046e-02f, 9.6784390e-02f,  1.51974149e-01f, 1.88821282e-01f};
constexpr double kNormalTail64[] = {
    3.7341198774887576e-11,  -4.214620484319719e-10,  1.0443709631083569e-10,
    4.012985628570631e-09,   -4.3547812948647285e-09, -1.9686736076177096e-08,
    3.979109847948726e-08,   6.617114031617589e-08,   -2.560592247141351e-07,
    -1.5622854202251649e-07, 1.480322355528757e-06,   1.7864506480482754e-07,
    -8.78624703290086e-06,   -4.769171283300536e-07,  5.777374668713712e-05,
    3.333605188788428e-05,   -0.0004077046156947422,  -0.0008699230891126944,
    0.0018850472417491558,   0.01509914372258702,     0.04663046448991294,
    0.09678435018555673,     0.15197416049297302,     0.18882128260393785};

// exp's Taylor series, from the highest power down. Floats need only the last eight terms.
constexpr double kExpSeries[] = {1. / 6227020800,
                                 1. / 479001600,
                                 1. / 39916800,
                                 1. / 3628800,
                                 1. / 362880,
                                 1. / 40320,
                                 1. / 5040,
                                 1. / 720,
                                 1. / 120,
                                 1. / 24,
                                 1. / 6,
                                 1. / 2,
                                 1,
                                 1};

template <class T, int Lanes>
class SmoothActivations {
  using Floats = Vector<T, Lanes>;
  static constexpr bool kIsDouble = std::is_same_v<T, double>;
  using Bits = Vector<std::conditional_t<kIsDouble, u64, u32>, Lanes>;

 public:
  // Applies a smooth activation in place. A value's result does not depend on its position.
  static __attribute__((noinline)) void apply(Activation::Kind kind, T* values, i64 count) {
    if (kind == Activation::kSilu) return apply_to_each<Activation::kSilu>(values, count);
    if (kind == Activation::kGelu) return apply_to_each<Activation::kGelu>(values, count);
    apply_to_each<Activation::kGeluTanh>(values, count);
  }

 private:
  template <Activation::Kind Kind>
  static SC_INLINE void apply_to_each(T* values, i64 count) {
    for (; count >= Lanes; count -= Lanes, values += Lanes) {
      store<Lanes>(values, activated<Kind>(load<Lanes>(values)));
    }
    if (count == 0) return;
    T last[Lanes] = {};
    convert<Lanes>(values, last, count);
    store<Lanes>(last, activated<Kind>(load<Lanes>(last)));
    convert<Lanes>(last, values, count);
  }

  template <Activation::Kind Kind>
  static SC_INLINE Floats activated(Floats x) {
    const Floats size = x < 0 ? -x : x;
    Floats tail;
    if constexpr (Kind == Activation::kSilu) {
      tail = logistic_tail(size);
    } else if constexpr (Kind == Activation::kGelu) {
      tail = normal_tail(size);
    } else {  // (1 + tanh(u)) / 2 is the logistic function of 2u.
      constexpr double kFactor = 1.5957691216057308;  // 2 * sqrt(2 / pi)
      tail = logistic_tail(size * (T(kFactor) + T(kFactor * 0.044715) * size * size));
    }
    return x * (x < 0 ? tail : 1 - tail);
  }

  static SC_INLINE Floats logistic_tail(Floats x) {
    const Floats odds = exp_of_negative(-x);
    return odds / (1 + odds);
  }

  static SC_INLINE Floats normal_tail(Floats x) {
    const Floats t = 4 / (4 + x), u = 2 * t - 1;
    const Floats fit =
        kIsDouble ? polynomial<24>(kNormalTail64, u) : polynomial<10>(kNormalTail32, u);
    return exp_of_negative(x * x * T(-0.5)) * (t * fit);
  }

  // exp(x) = 2^n * exp(x - n ln 2), where n is the nearest integer to x / ln 2. Results that are
  // close to subnormal are zero, since arithmetic on subnormal numbers is slow.
  static SC_INLINE Floats exp_of_negative(Floats x) {
    constexpr int kMantissaBits = kIsDouble ? 52 : 23, kTerms = kIsDouble ? 14 : 8;
    // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
    constexpr T kRounder = kIsDouble ? 0x1.8p52 + 1023 : 0x1.8p23 + 127;
    // ln 2 in two parts, of which the first is short enough that its product with n is exact.
    constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.4286068203094173e-6;
    constexpr T kLeast = kIsDouble ? -700 : -82;
    const Floats bounded = x < kLeast ? Floats{} : x;
    const Floats biased = bounded * T(1.4426950408889634) + kRounder, n = biased - kRounder;
    const Floats rest = bounded - n * kLn2High - n * kLn2Low;
    const Floats power = Floats(Bits(biased) << kMantissaBits);
    return x < kLeast ? Floats{} : polynomial<kTerms>(kExpSeries, rest) * power;
  }

  // Horner's rule, on the last `Terms` of the coefficients.
  template <int Terms, class C, int Count>
  static SC_INLINE Floats polynomial(const C (&coefficients)[Count], Floats x) {
    Floats sum = Floats{} + T(coefficients[Count - Terms]);
    SC_UNROLL for (int at = Count - Terms + 1; at < Count; ++at) sum =
        sum * x + T(coefficients[at]);
    return sum;
  }
};

}  // namespace
}  // namespace sparseconv
