// Copies and fills, which unlike kernels really happen.
#include "stand_in.h"

int cudaMemcpyAsync(void *target, const void *source, size_t size_bytes, int kind, void *stream) {
  TRY(enter_runtime());
  Work copy = {.target = target, .source = source, .size_bytes = size_bytes, .duration_us = LAUNCH_US};
  return enqueue(stream, copy);
}

int cudaMemcpyPeerAsync(void *target, int target_device, const void *source, int source_device, size_t size_bytes,
                        void *stream) {
  return cudaMemcpyAsync(target, source, size_bytes, cudaMemcpyDeviceToDevice, stream);
}

int cudaMemcpy(void *target, const void *source, size_t size_bytes, int kind) {
  TRY(forbid_in_capture(__func__));
  return cudaMemcpyAsync(target, source, size_bytes, kind, NULL);
}

int cudaMemsetAsync(void *target, int value, size_t size_bytes, void *stream) {
  TRY(enter_runtime());
  Work fill = {.target = target, .fill = value, .size_bytes = size_bytes, .duration_us = LAUNCH_US};
  return enqueue(stream, fill);
}
