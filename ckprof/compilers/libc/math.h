#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(-1)
#define M_PI 3.141592653589793
