// What nvcc gives every file unasked.
#include <limits.h>
#include <math.h>
typedef unsigned short ushort;
typedef unsigned int uint;
namespace std {}
