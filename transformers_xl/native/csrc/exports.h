// The functions that Python calls. Each takes a struct of arguments and a number of threads, and returns 0, or 1 if it
// ran out of memory. Python has checked all shapes, strides and dtypes. The axes are named as in modeling/__init__.py.
#pragma once

#include "attention_backward.h"
#include "attention_forward.h"
#include "decode.h"
#include "elementwise.h"
#include "many_rows.h"

#define EXPORT(name, Arguments)                                                                               \
  extern "C" __attribute__((visibility("default"))) int xl_##name(const Arguments* arguments, Size threads) { \
    try {                                                                                                     \
      name(*arguments, threads);                                                                              \
      return 0;                                                                                               \
    } catch (const std::bad_alloc&) {                                                                         \
      return 1;                                                                                               \
    }                                                                                                         \
  }

EXPORT(activate, ActivationArguments)
EXPORT(attention_forward, AttentionArguments)
EXPORT(attention_backward, GradientArguments)
EXPORT(decode, DecodeArguments)
EXPORT(drop, DropoutArguments)
EXPORT(few_rows_linear, LinearArguments)
EXPORT(fingerprint, FingerprintArguments)
EXPORT(many_rows_linear, LinearArguments)

extern "C" {
// Python looks for this text in the file before it loads it. setup.py defines it.
__attribute__((visibility("default"))) extern const char xl_source_digest[] = SOURCE_DIGEST;
__attribute__((visibility("default"))) int xl_has_fast_bfloat16() { return HAS_FAST_BFLOAT16; }
}
