// What the binding calls. Addresses come as integers, so neither side needs torch's headers or its ABI.
#pragma once

#include <cstdint>
#include <string>

namespace specforce {

int shared_tokens();

// Returns why the kernel cannot run on the current device; empty if it can.
std::string probe();

// Launches on `stream` and returns at once. Throws if the launch is refused.
void commit(uintptr_t scores, uintptr_t active, uintptr_t scratch, uintptr_t kept, uintptr_t index, uintptr_t count,
            uintptr_t thresholds, uintptr_t top_ks, int videos, int frames, int height, int width, float threshold,
            int top_k, float largest, bool smooth, uintptr_t stream);

}  // namespace specforce
