// Zeroes the count that `patches` adds to.
extern "C" __global__ void clear(unsigned long long* count) { *count = 0; }
