// A stand-in for the CUDA driver, under which Triton's own launcher runs. It hands launches to Python.
#include <stdint.h>
#include <string.h>

int (*on_launch)(void *config, const char *name, void **params);

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetCount) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing) SUCCEEDS(cuPointerGetAttributes)

int cuGetErrorString(int code, const char **text) { *text = "refused by the stand-in"; return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = 1; return 0; }
int cuModuleLoadData(intptr_t *module, void *image) { *module = 1; return 0; }
int cuModuleGetFunction(char **function, void *module, const char *name) { *function = strdup(name); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = attribute ? 0 : 1024; return 0; }
int cuPointerGetAttribute(uint64_t *address, int attribute, uint64_t pointer) { *address = pointer; return 0; }
int cuLaunchKernelEx(void *config, char *function, void **params, void **extra) {
  return on_launch(config, function, params);
}

// Refuses what the driver's documentation forbids. The map's first word is then the tensor's address.
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, uint64_t *sizes,
                           uint64_t *strides, uint32_t *box, uint32_t *steps, int interleave, int swizzle) {
  uint32_t row_bytes = box[0] * (type == 0 ? 1 : 2);
  if (rank > 5 || address % 16 || row_bytes % 16 || (swizzle && row_bytes > 16u << swizzle)) return 1;
  for (uint32_t axis = 0; axis < rank; axis++)
    if (!sizes[axis] || !box[axis] || box[axis] > 256 || (axis && strides[axis - 1] % 16)) return 1;
  for (uint32_t axis = 1; axis + 1 < rank; axis++)
    if (strides[axis] < strides[axis - 1] * sizes[axis]) return 1;  // each axis must span the one inside it
  map[0] = address;
  return 0;
}
