// Error codes, the log, and the record of launches.
#include "stand_in.h"

#include <unistd.h>

int sticky_error;  // after a fault, CUDA fails every later call of the process
static __thread int last_error;

static void append_line(const char *variable, const char *kind, const char *detail) {
  const char *path = getenv(variable);
  FILE *log = path ? fopen(path, "ae") : NULL;
  if (log) {
    fprintf(log, "%d %s: %s\n", getpid(), kind, detail);
    fclose(log);
  }
}

void stand_in_log(const char *kind, const char *detail) { append_line("REHEARSE_LOG", kind, detail); }

void record_launch(const char *description) { append_line("REHEARSE_LAUNCHES", "launch", description); }

int refuse(int code, const char *call, const char *why) {
  char detail[512];
  snprintf(detail, sizeof detail, "%s: %s", call, why);
  stand_in_log("refusal", detail);
  // The driver's calls only return their error. The runtime's also keep it for cudaGetLastError.
  if (strncmp(call, "cuda", 4) == 0) {
    last_error = code;
  }
  return code;
}

void stand_in_fault(const char *why) {
  stand_in_log("illegal address", why);
  sticky_error = ILLEGAL_ADDRESS;
}

int stand_in_missing(const char *call) {
  fprintf(stderr, "rehearse: the stand-in has no %s\n", call);
  return refuse(UNSUPPORTED, call, "not in the stand-in");
}

int cudaPeekAtLastError(void) { return sticky_error ? sticky_error : last_error; }

int cudaGetLastError(void) {
  int code = cudaPeekAtLastError();
  last_error = OK;
  return code;
}

// In CUDA's own words, because callers tell errors apart by them.
const char *cudaGetErrorString(int code) {
  switch (code) {
    case OK: return "no error";
    case INVALID_VALUE: return "invalid argument";
    case NO_MEMORY: return "out of memory";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case INVALID_DEVICE: return "invalid device ordinal";
    case NO_CONTEXT: return "invalid device context";
    case NO_BINARY: return "no kernel image is available for execution on the device";
    case INVALID_HANDLE: return "invalid resource handle";
    case ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    case IN_CAPTURE: return "operation not permitted when stream is capturing";
    case CAPTURE_INVALIDATED: return "operation failed due to a previous error during capture";
    default: return "an error of the stand-in: see REHEARSE_LOG";
  }
}

const char *cudaGetErrorName(int code) { return cudaGetErrorString(code); }

// torch asks for the driver's own log, which stays empty here.
CUresult cuLogsRegisterCallback(CUlogsCallback callback, void *argument, CUlogsCallbackHandle *handle) { return OK; }

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) { return OK; }

CUresult cuGetErrorString(CUresult code, const char **text) {
  *text = cudaGetErrorString(code);
  return OK;
}
