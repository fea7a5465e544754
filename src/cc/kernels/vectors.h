#pragma once

#include <cstddef>  // Defines __GLIBC__.

// One build runs on any processor, with the widest vectors that it has.
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif
