// Smooth a chunk's scores, select tokens by a threshold or a top-k, and compact them: one thread block for each video.
//
// This file has no launch syntax and no CUDA header, so tests/support/cuda_on_cpu.cpp can run it on CPU threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specforce {

constexpr int kWarp = 32;
constexpr int kThreads = 1024;
constexpr int kRadius = 4;
constexpr int kSharedTokens = 6112;  // two floats a token and the warps' counts fill a block's default 48 KiB
constexpr int kByThreshold = -1;
constexpr int kRankBits = 33;

struct CommitArgs {
  const float* scores;    // [B, F, H, W]
  const uint8_t* active;  // [B, F, H, W]
  float* scratch;         // [B, 2, F, H, W] when smoothing more than kSharedTokens tokens, else null
  uint8_t* kept;          // [B, F, H, W]
  int32_t* index;         // [B, F * H * W]
  int32_t* count;         // [B]
  int frames, height, width;
  float threshold;
  bool smooth;
  const float* thresholds;  // [B, F] in place of `threshold`, or null
  int top_k;                // how many tokens to keep, or kByThreshold
  float largest;            // the score that an infinity counts as in a top-k
  const int32_t* top_ks;    // [B] in place of `top_k`, each in [0, F * H * W], or null
};

// Reflects i into [0, n) without repeating the edge, as often as it takes.
__device__ inline int mirror(int i, int n) {
  if (n == 1) return 0;
  while (i < 0 || i >= n) i = i < 0 ? -i : 2 * n - 2 - i;
  return i;
}

// Blurs with the Gaussian along an axis of n tokens that lie `stride` apart.
__device__ inline void blur(const float* in, float* out, int tokens, int n, int stride) {
  // exp(-d * d / 2) over its sum for d = -4 .. 4
  constexpr float taps[kRadius + 1] = {0.398943469f, 0.241971446f, 0.0539911274f, 0.00443186162f, 0.000133830625f};
  for (int token = threadIdx.x; token < tokens; token += blockDim.x) {
    const int place = token / stride % n;
    const float* line = in + (token - place * stride);
    float sum = taps[0] * in[token];
#pragma unroll
    for (int d = 1; d <= kRadius; ++d) {
      sum += taps[d] * line[mirror(place - d, n) * stride] + taps[d] * line[mirror(place + d, n) * stride];
    }
    out[token] = sum;
  }
}

// Returns the Gaussian-weighted mean of a token's score and the scores at the same place in later frames.
__device__ inline float mean_ahead(const float* scores, int token, int tokens, int frame_tokens) {
  float sum = 0.f, weights = 0.f;
  for (float d = 0.f; token < tokens; token += frame_tokens, d += 1.f) {
    const float weight = expf(-0.5f * d * d);
    sum += weight * scores[token];
    weights += weight;
  }
  return sum / weights;
}

struct Sums {
  int before;  // over the threads with a lower index
  int total;   // over the block
};

// Adds up one number for each warp. Every thread of the block must call it.
__device__ inline Sums sum_warps(int own, int* warp_counts) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  if (lane == 0) warp_counts[warp] = own;
  __syncthreads();
  const int theirs = lane < warps ? warp_counts[lane] : 0;
  __syncthreads();
  const int before = __reduce_add_sync(~0u, lane < warp ? theirs : 0);
  const int total = __reduce_add_sync(~0u, theirs);
  return {before, total};
}

// Counts the threads that vote. Every thread of the block must call it.
__device__ inline Sums count_votes(bool vote, int* warp_counts) {
  const unsigned votes = __ballot_sync(~0u, vote);
  const unsigned lanes_ahead = (1u << threadIdx.x % kWarp) - 1;
  const Sums warps = sum_warps(__popc(votes), warp_counts);
  return {warps.before + int(__popc(votes & lanes_ahead)), warps.total};
}

// One video's tokens in the order of a top-k: the active ones first, then NaN, then higher scores.
struct Ranking {
  const float* scores;
  const uint8_t* active;
  int tokens;
  float largest;

  // An integer of kRankBits bits, which is higher for a token that is kept sooner.
  __device__ uint64_t rank(int token) const {
    const float score = scores[token];
    const uint32_t size = score != score ? 0x7F800000u : __float_as_uint(fminf(fabsf(score), largest));
    const uint32_t ordered = score < 0.f ? 0x7FFFFFFFu - size : 0x7FFFFFFFu + size;
    return uint64_t{active[token] != 0} << 32 | ordered;
  }

  // How many tokens have at least this rank. Every thread of the block must call it.
  __device__ int count_from(uint64_t least, int* warp_counts) const {
    int own = 0;
    for (int token = threadIdx.x; token < tokens; token += blockDim.x) own += rank(token) >= least;
    return sum_warps(__reduce_add_sync(~0u, own), warp_counts).total;
  }

  // The highest rank that at least `wanted` tokens reach, found a bit at a time.
  __device__ uint64_t least_kept(int wanted, int* warp_counts) const {
    uint64_t least = 0;
    for (int bit = kRankBits - 1; bit >= 0; --bit) {
      const uint64_t candidate = least | uint64_t{1} << bit;
      if (count_from(candidate, warp_counts) >= wanted) least = candidate;
    }
    return least;
  }
};

// One thread block smooths, selects and compacts one video's tokens. It may have any whole number of warps up to
// kThreads. CommitArgs gives the shapes.
__global__ void __launch_bounds__(kThreads) commit_kernel(const CommitArgs args) {
  __shared__ float shared[2 * kSharedTokens];
  __shared__ int warp_counts[kThreads / kWarp];

  const int frame_tokens = args.height * args.width, tokens = args.frames * frame_tokens;
  const size_t first = size_t{blockIdx.x} * tokens;
  const float* scores = args.scores + first;
  if (args.smooth) {
    float* across = args.scratch ? args.scratch + 2 * first : shared;
    float* down = across + tokens;
    blur(scores, across, tokens, args.width, 1);
    __syncthreads();
    blur(across, down, tokens, args.height, args.width);
    __syncthreads();
    // From here on a thread reads only the scores that it has written, so no barrier follows.
    for (int token = threadIdx.x; token < tokens; token += blockDim.x) {
      across[token] = mean_ahead(down, token, tokens, frame_tokens);
    }
    scores = across;
  }

  const int wanted = args.top_ks ? args.top_ks[blockIdx.x] : args.top_k;
  const Ranking ranking{scores, args.active + first, tokens, args.largest};
  uint64_t least = 0;
  int ties = 0;  // how many more tokens of the least rank are kept: those at the lowest positions
  if (wanted != kByThreshold) {
    least = ranking.least_kept(wanted, warp_counts);
    ties = wanted - ranking.count_from(least + 1, warp_counts);
  }

  int count = 0;
  for (int start = 0; start < tokens; start += blockDim.x) {
    const int token = start + threadIdx.x;
    const bool exists = token < tokens;
    bool keep;
    if (wanted == kByThreshold) {
      float threshold = args.threshold;
      if (args.thresholds && exists) threshold = args.thresholds[blockIdx.x * args.frames + token / frame_tokens];
      keep = exists && args.active[first + token] && !(scores[token] <= threshold);  // not `>`: NaN stays active
    } else {
      const uint64_t rank = exists ? ranking.rank(token) : 0;
      const bool is_tied = exists && rank == least;
      const Sums tied = count_votes(is_tied, warp_counts);
      keep = rank > least || (is_tied && tied.before < ties);
      ties -= tied.total;
    }
    if (exists) args.kept[first + token] = keep;
    const Sums kept = count_votes(keep, warp_counts);
    if (keep) args.index[first + count + kept.before] = token;
    count += kept.total;
  }

  for (int rest = count + threadIdx.x; rest < tokens; rest += blockDim.x) args.index[first + rest] = -1;
  if (threadIdx.x == 0) args.count[blockIdx.x] = count;
}

}  // namespace specforce
