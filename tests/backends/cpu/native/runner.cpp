// Runs calls that runner.py sends over standard input, and sends the results back.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "dispatch.h"
#include "schedule.h"

using namespace varattn;

template <class T>
T receive() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

struct Piece {
  char* start;
  int64_t bytes;
};

// One tensor: a field of Params that points at it, its span, and the pieces of that span in use.
void receive_tensor(Params& p, std::vector<void*>& spans, std::vector<Piece>& pieces) {
  const auto field = receive<int64_t>(), same_as = receive<int64_t>();
  char* span = static_cast<char*>(same_as < 0 ? std::malloc(receive<int64_t>()) : nullptr);
  for (int64_t left = span ? receive<int64_t>() : 0; left; --left) {
    const Piece piece{span + receive<int64_t>(), receive<int64_t>()};
    if (std::fread(piece.start, piece.bytes, 1, stdin) != 1) std::exit(1);
    pieces.push_back(piece);
  }
  spans.push_back(span);
  std::memcpy(reinterpret_cast<char*>(&p) + field, &spans[span ? spans.size() - 1 : same_as], 8);
}

int main() {
  const auto kernels = usable_kernels();
  for (const auto& [name, kernel] : kernels) std::printf("%s ", name.c_str());
  std::puts("");
  while (std::fflush(stdout) == 0) {
    Params p = receive<Params>();
    const Kernel& kernel = *kernels[receive<int64_t>()].second;
    const bool backward = receive<int64_t>();
    const int threads = receive<int64_t>();
    std::vector<void*> spans;
    std::vector<Piece> pieces;
    for (auto left = receive<int64_t>(); left; --left) receive_tensor(p, spans, pieces);
    std::vector<char> scratch(scratch_bytes(kernel, p, backward, threads), char(0xFF));
    Interrupt never;
    run(kernel, p, backward, threads, reinterpret_cast<float*>(scratch.data()), never);
    for (const Piece& piece : pieces) std::fwrite(piece.start, piece.bytes, 1, stdout);
    for (void* span : spans) std::free(span);
  }
}
