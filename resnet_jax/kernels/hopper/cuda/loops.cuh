// A loop that is unrolled, so that the arrays which it indexes stay in registers.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)
