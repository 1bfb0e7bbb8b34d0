// Just enough of CUDA C++ for nonlin's kernels to run on the host.
#pragma once
#include "host.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline
#define __noinline__

#define threadIdx host_position
#define blockDim host_size
#define blockIdx (host::Triple{host_position.y, 0, 0})

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
#define __fsqrt_rn __builtin_sqrtf
#define __dsqrt_rn __builtin_sqrt
#define __fmaf_rn __builtin_fmaf
#define __fma_rn __builtin_fma
#define fabsf __builtin_fabsf
#define floorf __builtin_floorf
#define floor __builtin_floor
#define rintf __builtin_rintf
#define rint __builtin_rint
#define fabs __builtin_fabs
inline unsigned __float_as_uint(float a) { return host::bit_cast<unsigned>(a); }
inline float __uint_as_float(unsigned a) { return host::bit_cast<float>(a); }
inline long long __double_as_longlong(double a) { return host::bit_cast<long long>(a); }
inline double __longlong_as_double(long long a) { return host::bit_cast<double>(a); }

// Inline PTX is recognised by its whole text, operands included. Any other fails to compile.
constexpr int ptx_number(const char* text) {
  const char* known[] = {
      R"~("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits))~",
      R"~("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value))~",
      R"~("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value))~",
  };
  for (int i = 0; i < 3; ++i) {
    if (__builtin_strcmp(text, known[i]) == 0) return i;
  }
  return -1;
}

template <int Number> void ptx(float& value, unsigned short& bits) {
  static_assert(Number >= 0, "unknown inline PTX");
  static_assert(Number != 2 || __CUDA_ARCH__ >= 800, "cvt.rn.bf16.f32 needs sm_80");
  if (Number == 0) value = host::from_half(bits);
  else bits = Number == 1 ? host::to_half(value) : host::to_bfloat(value);
}

#define asm(...) ptx<ptx_number(#__VA_ARGS__)>(value, bits)
