// One CPU library: the header states/<VC_KERNEL>.h, for the input types VC_TYPE0, VC_TYPE1, ...
#include "cpu/launch.h"
#include "select_kernel.h"

VC_EXPORT const char* vc_error(int64_t) { return "unknown error"; }
