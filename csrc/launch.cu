#include <cuda_runtime.h>

#include <stdexcept>

#include "commit.cuh"
#include "launch.h"

namespace specforce {

int shared_tokens() { return kSharedTokens; }

std::string probe() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, commit_kernel);
  cudaGetLastError();  // clears it, or the next launch would report it
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

void commit(uintptr_t scores, uintptr_t active, uintptr_t scratch, uintptr_t kept, uintptr_t index, uintptr_t count,
            uintptr_t thresholds, uintptr_t top_ks, int videos, int frames, int height, int width, float threshold,
            int top_k, float largest, bool smooth, uintptr_t stream) {
  const CommitArgs args{reinterpret_cast<const float*>(scores),
                        reinterpret_cast<const uint8_t*>(active),
                        reinterpret_cast<float*>(scratch),
                        reinterpret_cast<uint8_t*>(kept),
                        reinterpret_cast<int32_t*>(index),
                        reinterpret_cast<int32_t*>(count),
                        frames, height, width, threshold, smooth,
                        reinterpret_cast<const float*>(thresholds),
                        top_k, largest,
                        reinterpret_cast<const int32_t*>(top_ks)};
  commit_kernel<<<videos, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(args);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("commit did not launch: ") + cudaGetErrorString(error));
  }
}

}  // namespace specforce
