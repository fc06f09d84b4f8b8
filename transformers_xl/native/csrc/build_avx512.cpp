// One build of all kernels. setup.py gives this file the compiler flags for its instruction set.
#include "exports.h"
