// Includes the header of states/ that VC_KERNEL names.
#define VC_QUOTE(text) #text
#define VC_HEADER(name) VC_QUOTE(states/name.h)
#include VC_HEADER(VC_KERNEL)
