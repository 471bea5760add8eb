// Worker threads and their floating-point mode.
#pragma once

#include <thread>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace varattn {

// Calls work(0), and work(i) for as many other i < count as there are threads to be had.
// `work` must not throw.
template <class Work>
void on_threads(int count, Work work) {
  if (count == 1) return work(0);
#if defined(_OPENMP)  // on Linux this is torch's own pool
#pragma omp parallel num_threads(count)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> others;
  try {
    for (int i = 1; i < count; ++i) others.emplace_back(work, i);
  } catch (const std::exception&) {
    // The threads that did start share all the work between them.
  }
  work(0);
  for (std::thread& other : others) other.join();
#endif
}

// Tiny probabilities make denormal products, which some x86 cores take 100 times as long over.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#else
 public:
  FlushDenormals() {}
#endif
};

}  // namespace varattn
