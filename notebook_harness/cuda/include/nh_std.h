// The parts of the C++ library that device code uses, taken from libcu++.
#pragma once

#include <cuda/std/array>
#include <cuda/std/limits>
#include <cuda/std/tuple>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
#include <cuda/std/__algorithm/clamp.h>
#include <cuda/std/__algorithm/max.h>
#include <cuda/std/__algorithm/min.h>

// Name by name: all of libcu++ would make `exp` ambiguous after `using namespace std`.
namespace std {
namespace nh = ::cuda::std;
using ::abs, ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::cbrt, ::ceil, ::copysign, ::cos, ::cosh,
    ::erf, ::erfc, ::exp, ::exp2, ::expf, ::expm1, ::fabs, ::fabsf, ::floor, ::fma, ::fmax, ::fmaxf, ::fmin, ::fminf,
    ::fmod, ::frexp, ::hypot, ::isfinite, ::isinf, ::isnan, ::ldexp, ::lgamma, ::llround, ::log, ::log10, ::log1p,
    ::log2, ::logf, ::lrint, ::lround, ::modf, ::nearbyint, ::nextafter, ::pow, ::powf, ::remainder, ::rint, ::round,
    ::signbit, ::sin, ::sinh, ::sqrt, ::sqrtf, ::tan, ::tanh, ::tanhf, ::tgamma, ::trunc;
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t, ::memcpy, ::memset, ::printf, ::ptrdiff_t, ::size_t,
    ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uintptr_t;
using nh::array, nh::bool_constant, nh::clamp, nh::common_type, nh::common_type_t, nh::conditional, nh::conditional_t,
    nh::decay, nh::decay_t, nh::declval, nh::enable_if, nh::enable_if_t, nh::false_type, nh::get,
    nh::index_sequence, nh::integer_sequence, nh::integral_constant, nh::is_arithmetic,
    nh::is_arithmetic_v, nh::is_convertible, nh::is_convertible_v, nh::is_floating_point, nh::is_floating_point_v,
    nh::is_integral, nh::is_integral_v, nh::is_pointer, nh::is_pointer_v, nh::is_same, nh::is_same_v, nh::is_signed,
    nh::is_signed_v, nh::is_unsigned, nh::is_unsigned_v, nh::make_index_sequence, nh::make_pair, nh::make_signed,
    nh::make_signed_t, nh::make_tuple, nh::make_unsigned, nh::make_unsigned_t, nh::max, nh::min,
    nh::numeric_limits, nh::pair, nh::remove_const, nh::remove_const_t, nh::remove_cv, nh::remove_cv_t,
    nh::remove_pointer, nh::remove_pointer_t, nh::remove_reference, nh::remove_reference_t, nh::swap, nh::tie,
    nh::true_type, nh::tuple, nh::void_t;
}
