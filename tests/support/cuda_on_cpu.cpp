// Runs csrc/commit.cuh on CPU threads, one a CUDA thread, so that the sanitizers can watch it.
//
// Arguments: threads B F H W threshold smooth top_k. Reads scores and active; writes kept, index and count.
#include <barrier>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <optional>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __popc std::popcount
#define __float_as_uint std::bit_cast<uint32_t>

struct Index { unsigned x; };
thread_local Index threadIdx;
Index blockIdx, blockDim;

struct Warp {
  std::barrier<> barrier{32};
  unsigned values[32];
};
std::deque<Warp> warps;
std::optional<std::barrier<>> block_barrier;

void __syncthreads() { block_barrier->arrive_and_wait(); }

unsigned __reduce_add_sync(unsigned, unsigned value) {
  Warp& warp = warps[threadIdx.x / 32];
  warp.values[threadIdx.x % 32] = value;
  warp.barrier.arrive_and_wait();
  unsigned sum = 0;
  for (unsigned other : warp.values) sum += other;
  warp.barrier.arrive_and_wait();
  return sum;
}

unsigned __ballot_sync(unsigned mask, bool vote) { return __reduce_add_sync(mask, unsigned{vote} << threadIdx.x % 32); }

#include "commit.cuh"

template <typename T> void receive(std::vector<T>& values) {
  if (std::fread(values.data(), sizeof(T), values.size(), stdin) != values.size()) std::exit(2);
}

template <typename T> void send(const std::vector<T>& values) {
  std::fwrite(values.data(), sizeof(T), values.size(), stdout);
}

int main(int, char** argv) {
  blockDim.x = std::atoi(argv[1]);
  const int B = std::atoi(argv[2]), F = std::atoi(argv[3]), H = std::atoi(argv[4]), W = std::atoi(argv[5]);
  const size_t all = B * F * H * W;
  std::vector<float> scores(all), scratch(F * H * W > specforce::kSharedTokens ? 2 * all : 0);
  std::vector<uint8_t> active(all), kept(all, 7);
  std::vector<int32_t> index(all, 7), count(B, -7);
  receive(scores);
  receive(active);
  // An odd batch gets its threshold from memory, and the argument must then be ignored.
  const std::vector<float> thresholds(B * F, std::strtof(argv[6], nullptr));
  const specforce::CommitArgs args{scores.data(), active.data(), scratch.empty() ? nullptr : scratch.data(),
                                   kept.data(),   index.data(),  count.data(),
                                   F, H, W, B % 2 ? NAN : thresholds[0], std::atoi(argv[7]) != 0,
                                   B % 2 ? thresholds.data() : nullptr, std::atoi(argv[8]), FLT_MAX, nullptr};

  warps.resize(blockDim.x / 32);
  block_barrier.emplace(blockDim.x);
  for (blockIdx.x = 0; blockIdx.x < unsigned(B); ++blockIdx.x) {
    std::vector<std::jthread> threads;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threads.emplace_back([&args, i] {
        threadIdx.x = i;
        specforce::commit_kernel(args);
      });
    }
  }
  send(kept);
  send(index);
  send(count);
}
