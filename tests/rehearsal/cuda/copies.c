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

int cudaMemset(void *target, int value, size_t size_bytes) { return cudaMemsetAsync(target, value, size_bytes, NULL); }

int cudaMemcpy2DAsync(char *target, size_t target_pitch_bytes, const char *source, size_t source_pitch_bytes,
                      size_t row_bytes, size_t row_count, int kind, void *stream) {
  if (is_too_large_to_touch(row_bytes * row_count)) {
    return stand_in_launch(stream, NULL, LAUNCH_US);
  }
  for (size_t row = 0; row < row_count; row++) {
    TRY(cudaMemcpyAsync(target + row * target_pitch_bytes, source + row * source_pitch_bytes, row_bytes, kind, stream));
  }
  return OK;
}

// Only a kernel could read the symbol.
int cudaMemcpyToSymbol(void) { return enter_runtime(); }
