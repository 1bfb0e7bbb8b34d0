// For the Metal shim: float16 in portable software, and a loop over the launch grid.
#pragma once

namespace host {

template <typename To, typename From> inline To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// To nearest even among the values with this many digits and this least exponent.
inline double round_to(double value, int digits, int least) {
  int exponent;
  __builtin_frexp(value, &exponent);
  const int quantum = (exponent - 1 > least ? exponent - 1 : least) - (digits - 1);
  return __builtin_ldexp(__builtin_rint(__builtin_ldexp(value, -quantum)), quantum);
}

inline float from_half(unsigned short bits) {
  const int exponent = (bits >> 10) & 31, fraction = bits & 1023;
  float size = exponent ? __builtin_ldexpf(1024 + fraction, exponent - 25) : fraction * 0x1p-24f;
  if (exponent == 31) size = fraction ? __builtin_nanf("") : __builtin_inff();
  return bits >> 15 ? -size : size;
}

inline unsigned short to_half(float value) {
  if (value != value) return 0x7fff;
  const int sign = __builtin_signbit(value) ? 0x8000 : 0;
  if (__builtin_fabsf(value) >= 65520) return sign | 0x7c00;
  const float size = round_to(__builtin_fabsf(value), 11, -14);
  if (size < 0x1p-14f) return sign | static_cast<int>(size * 0x1p24f);
  return sign | ((bit_cast<unsigned>(size) >> 13) - (112 << 10));
}

struct Triple { unsigned x, y, z; };

// An argument is read from its slot by the type that the kernel declares.
template <typename T> struct Slot {
  static T read(void* slot) { return *static_cast<T*>(slot); }
};
template <typename T> struct Slot<T&> {
  static T& read(void* slot) { return **static_cast<T**>(slot); }
};

template <int... I> struct Indices {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Indices<I...> {};

template <typename... Args, int... I>
void call(void (*entry)(Args...), void** slots, Indices<I...>) {
  entry(Slot<Args>::read(slots[I])...);
}

// Threads are counted in two levels; `position` is (inner, outer).
template <typename... Args>
void launch(void (*entry)(Args...), void** slots, Triple* position, Triple size) {
  for (position->y = 0; position->y < size.y; ++position->y) {
    for (position->x = 0; position->x < size.x; ++position->x) {
      call(entry, slots, CountTo<sizeof...(Args)>());
    }
  }
}

}  // namespace host

extern "C" {
host::Triple host_position, host_size;
}
