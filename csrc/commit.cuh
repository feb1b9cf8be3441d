// Smooth, threshold and compact a chunk's scores: one block a video.
//
// This file has no launch syntax and no CUDA header, so tests/cuda_on_cpu.cpp can run it on CPU threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specforce {

constexpr int kWarp = 32;
constexpr int kThreads = 1024;
constexpr int kRadius = 4;
constexpr int kSharedTokens = 6112;  // two floats a token and the warps' counts fill a block's default 48 KiB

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
  const float* thresholds;  // [B] in place of `threshold`, or null
};

// Reflects i into [0, n) without repeating the edge, as often as it takes.
__device__ inline int mirror(int i, int n) {
  if (n == 1) return 0;
  while (i < 0 || i >= n) i = i < 0 ? -i : 2 * n - 2 - i;
  return i;
}

// The Gaussian along an axis of n tokens that lie `stride` apart.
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

// The weighted mean of a token and of its place in the later frames.
__device__ inline float mean_ahead(const float* scores, int token, int tokens, int frame_tokens) {
  float sum = 0.f, weights = 0.f;
  for (float d = 0.f; token < tokens; token += frame_tokens, d += 1.f) {
    const float weight = expf(-0.5f * d * d);
    sum += weight * scores[token];
    weights += weight;
  }
  return sum / weights;
}

// Takes any whole number of warps up to kThreads.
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
    scores = down;
  }

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const float threshold = args.thresholds ? args.thresholds[blockIdx.x] : args.threshold;
  int count = 0;
  for (int start = 0; start < tokens; start += blockDim.x) {
    const int token = start + threadIdx.x;
    bool keep = false;
    if (token < tokens) {
      const float score = args.smooth ? mean_ahead(scores, token, tokens, frame_tokens) : scores[token];
      keep = args.active[first + token] && !(score <= threshold);  // not `>`: a NaN score stays active
      args.kept[first + token] = keep;
    }
    const unsigned votes = __ballot_sync(~0u, keep);
    if (lane == 0) warp_counts[warp] = __popc(votes);
    __syncthreads();

    const int theirs = lane < warps ? warp_counts[lane] : 0;
    const int before = count + __reduce_add_sync(~0u, lane < warp ? theirs : 0);
    count += __reduce_add_sync(~0u, theirs);
    if (keep) args.index[first + before + __popc(votes & ((1u << lane) - 1))] = token;
    __syncthreads();
  }

  for (int rest = count + threadIdx.x; rest < tokens; rest += blockDim.x) args.index[first + rest] = -1;
  if (threadIdx.x == 0) args.count[blockIdx.x] = count;
}

}  // namespace specforce
