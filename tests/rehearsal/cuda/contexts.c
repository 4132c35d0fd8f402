// Primary contexts: one for each device that a process uses, bound to each thread separately.
#include "stand_in.h"

#define CONTEXT_BYTES (520 * MIB)

__thread int current_device;
__thread bool context_is_bound;
static bool has_context[MOST_GPUS];

// A context's handle is the address of its flag.
static CUcontext context_of(int device) { return (CUcontext)&has_context[device]; }

static int open_context(int device, const char *call) {
  TRY(find_devices());
  if (device < 0 || device >= device_count) {
    return refuse(INVALID_DEVICE, call, "no such device");
  }
  if (has_context[device]) {
    return OK;
  }
  if (!charge(device, CONTEXT_BYTES)) {
    return refuse(NO_MEMORY, call, "no room for a context");
  }
  has_context[device] = true;
  cap_host_memory();
  char gpu[16];
  snprintf(gpu, sizeof gpu, "%d", gpu_of_device[device]);
  stand_in_log("context", gpu);
  return OK;
}

int cudaSetDevice(int device) {
  TRY(open_context(device, __func__));
  current_device = device;
  context_is_bound = true;
  return OK;
}

// What the runtime does before nearly every call. The driver's calls do not, and fail on a thread with no context.
int enter_runtime(void) {
  TRY(cudaSetDevice(current_device));
  return sticky_error;
}

int cudaGetDevice(int *device) {
  *device = current_device;
  return find_devices();
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = context_is_bound ? context_of(current_device) : NULL;
  return OK;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  *device = current_device;
  return context_is_bound ? OK : NO_CONTEXT;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context) {
    context_is_bound = false;
    return OK;
  }
  return cudaSetDevice((bool *)context - has_context);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  TRY(open_context(device, __func__));
  *context = context_of(device);
  return OK;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context[device];
  return OK;
}
