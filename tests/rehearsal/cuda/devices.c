// What a device says about itself. None of this opens a context.
#include "stand_in.h"

#define L2_BYTES (50 * MIB)
#define REGISTERS_PER_SM 65536
#define MOST_THREADS_PER_SM 2048
#define MEMORY_BUS_BITS 5120
#define RESERVED_SHARED_BYTES 1024

CUresult cuInit(unsigned flags) { return find_devices(); }

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return OK;
}

int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }

int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }

CUresult cuDeviceGetCount(int *count) {
  int code = find_devices();
  *count = device_count;
  return code;
}

int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }

CUresult cuDeviceGet(CUdevice *device, int index) {
  TRY(find_devices());
  *device = index;
  return index < device_count ? OK : INVALID_DEVICE;
}

int cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
  *can_access = 0;
  return OK;
}

static int attribute_value(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return model.arch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return model.arch % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return model.sm_count;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return L2_BYTES;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return DEFAULT_SHARED_BYTES;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return model.shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return model.shared_bytes + RESERVED_SHARED_BYTES;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return REGISTERS_PER_SM;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return REGISTERS_PER_SM;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return MOST_THREADS_PER_BLOCK;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return MOST_THREADS_PER_SM;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return MOST_GRID_X;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return MOST_GRID_Y_OR_Z;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return MOST_GRID_Y_OR_Z;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;         // kHz
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;  // kHz
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return MEMORY_BUS_BITS;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  TRY(find_devices());
  *value = attribute_value(attribute);
  return OK;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  TRY(find_devices());
  if (device < 0 || device >= device_count) {
    REFUSE(INVALID_DEVICE, "no such device");
  }
  *properties = (struct cudaDeviceProp){
      .major = model.arch / 10,
      .minor = model.arch % 10,
      .multiProcessorCount = model.sm_count,
      .totalGlobalMem = model.memory_bytes,
      .sharedMemPerBlock = DEFAULT_SHARED_BYTES,
      .sharedMemPerBlockOptin = model.shared_bytes,
      .sharedMemPerMultiprocessor = model.shared_bytes + RESERVED_SHARED_BYTES,
      .regsPerBlock = REGISTERS_PER_SM,
      .regsPerMultiprocessor = REGISTERS_PER_SM,
      .warpSize = 32,
      .maxThreadsPerBlock = MOST_THREADS_PER_BLOCK,
      .maxThreadsPerMultiProcessor = MOST_THREADS_PER_SM,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {MOST_THREADS_PER_BLOCK, MOST_THREADS_PER_BLOCK, 64},
      .maxGridSize = {MOST_GRID_X, MOST_GRID_Y_OR_Z, MOST_GRID_Y_OR_Z},
      .l2CacheSize = L2_BYTES,
      .memoryBusWidth = MEMORY_BUS_BITS,
      .unifiedAddressing = 1,
      .pciBusID = gpu_of_device[device],
      .uuid = gpu_uuid(gpu_of_device[device]),
  };
  strcpy(properties->name, model.name);
  return OK;
}
