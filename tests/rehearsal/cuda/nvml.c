// NVML, for torch, vLLM and the nvidia-ml-py package. It ignores CUDA_VISIBLE_DEVICES and opens no context.
#include "stand_in.h"

#define RESERVED_BYTES (480 * MIB)  // the driver's own, which CUDA leaves out of a device's total

enum { NVML_UNINITIALIZED = 1, NVML_INVALID_ARGUMENT = 2, NVML_UNSUPPORTED = 3, NVML_NOT_FOUND = 6 };

typedef size_t Handle;  // the GPU's index plus one, since NULL is no handle

typedef struct {
  unsigned long long total_bytes;
  unsigned long long free_bytes;
  unsigned long long used_bytes;  // with the reserve
} Memory;

typedef struct {
  unsigned version;
  unsigned long long total_bytes;
  unsigned long long reserved_bytes;
  unsigned long long free_bytes;
  unsigned long long used_bytes;  // without the reserve
} MemoryV2;

static int user_count;

static int gpu_of(Handle handle) { return handle - 1; }

int nvmlInit_v2(void) {
  find_devices();
  __sync_fetch_and_add(&user_count, 1);
  return OK;
}

int nvmlInit(void) { return nvmlInit_v2(); }

int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }

static int require_init(void) { return user_count > 0 ? OK : NVML_UNINITIALIZED; }

int nvmlShutdown(void) {
  TRY(require_init());
  __sync_fetch_and_sub(&user_count, 1);
  return OK;
}

const char *nvmlErrorString(int code) { return "an error of the stand-in's NVML"; }

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(unsigned *count) {
  TRY(require_init());
  *count = gpu_count;
  return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, Handle *handle) {
  TRY(require_init());
  if (gpu >= (unsigned)gpu_count) {
    return NVML_INVALID_ARGUMENT;
  }
  *handle = gpu + 1;
  return OK;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, Handle *handle) {
  TRY(require_init());
  for (int gpu = 0; gpu < gpu_count; gpu++) {
    char uuid[UUID_TEXT_BYTES];
    gpu_uuid_text(gpu, uuid);
    if (strcmp(uuid, wanted) == 0) {
      return nvmlDeviceGetHandleByIndex_v2(gpu, handle);
    }
  }
  return NVML_NOT_FOUND;
}

// The address is DOMAIN:BUS:DEVICE.FUNCTION, and each GPU's bus is its index.
int nvmlDeviceGetHandleByPciBusId_v2(const char *address, Handle *handle) {
  unsigned bus;
  if (sscanf(address, "%*x:%x", &bus) != 1) {
    return NVML_INVALID_ARGUMENT;
  }
  return nvmlDeviceGetHandleByIndex_v2(bus, handle);
}

int nvmlDeviceGetIndex(Handle handle, unsigned *gpu) {
  *gpu = gpu_of(handle);
  return OK;
}

int nvmlDeviceGetUUID(Handle handle, char *text, unsigned size_bytes) {
  char uuid[UUID_TEXT_BYTES];
  gpu_uuid_text(gpu_of(handle), uuid);
  snprintf(text, size_bytes, "%s", uuid);
  return OK;
}

int nvmlDeviceGetName(Handle handle, char *name, unsigned size_bytes) {
  TRY(require_init());
  snprintf(name, size_bytes, "%s", model.name);
  return OK;
}

int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
  TRY(require_init());
  *major = model.arch / 10;
  *minor = model.arch % 10;
  return OK;
}

int nvmlDeviceGetNumGpuCores(Handle handle, unsigned *count) {
  TRY(require_init());
  *count = model.sm_count * (model.arch == 80 ? 64 : 128);
  return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
  TRY(require_init());
  memory->total_bytes = model.memory_bytes + RESERVED_BYTES;
  memory->reserved_bytes = RESERVED_BYTES;
  memory->used_bytes = used_bytes(gpu_of(handle));
  memory->free_bytes = model.memory_bytes - memory->used_bytes;
  return OK;
}

int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
  MemoryV2 parts;
  TRY(nvmlDeviceGetMemoryInfo_v2(handle, &parts));
  memory->total_bytes = parts.total_bytes;
  memory->free_bytes = parts.free_bytes;
  memory->used_bytes = parts.used_bytes + parts.reserved_bytes;
  return OK;
}

// ---- A GPU that is never throttled

int nvmlDeviceGetClockInfo(Handle handle, int clock, unsigned *megahertz) {
  *megahertz = 1000;
  return require_init();
}

int nvmlDeviceGetPowerUsage(Handle handle, unsigned *milliwatts) {
  *milliwatts = 100000;
  return require_init();
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Handle handle, unsigned long long *reasons) {
  *reasons = 0;
  return require_init();
}

// ---- What torch's allocator asks, to word an out-of-memory error and to choose a kind of handle

int nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned *count, void *processes) {
  *count = 0;
  return OK;
}

typedef struct {
  unsigned version;
  unsigned char fields[28];  // as far as its state, for which zero means that there is no fabric
} FabricInfo;

int nvmlDeviceGetGpuFabricInfoV(Handle handle, FabricInfo *info) {
  memset(info->fields, 0, sizeof info->fields);
  return OK;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_UNSUPPORTED; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_UNSUPPORTED; }
