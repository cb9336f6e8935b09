#pragma once

// The C library's transcendental functions differ in the last bit between releases and CPUs. These
// use only IEEE arithmetic, so they agree everywhere. They are accurate to about 1e-14.
namespace isoline::portable {

double exp(double x);  // For |x| < 700.
double log(double x);  // For finite x > 0.

struct SinCos {
  double sin;
  double cos;
};
SinCos sincos(double angle);  // For |angle| < 2^26.

}  // namespace isoline::portable
