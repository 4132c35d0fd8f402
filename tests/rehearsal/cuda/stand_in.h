// A stand-in for the CUDA runtime, the driver and NVML, in one library. This is what its files share.
//
// Device memory is host memory that is mapped when first touched. Work runs at once, or is recorded while its stream
// captures. Kernels compute nothing: the Python package `stand_in` queues their results behind them.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <driver_types.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define MIB ((size_t)1 << 20)
#define PAGE_BYTES (2 * MIB)
#define DEFAULT_SHARED_BYTES 49152  // what a kernel may use without opting in
#define MOST_THREADS_PER_BLOCK 1024
#define MOST_GRID_X 0x7fffffff
#define MOST_GRID_Y_OR_Z 65535
#define MOST_GPUS 8
#define UUID_TEXT_BYTES 41
#define LAUNCH_US 1.0
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

// The runtime and the driver give these the same numbers.
enum {
  OK = 0,
  INVALID_VALUE = 1,
  NO_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  NO_CONTEXT = 201,
  NO_BINARY = 209,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
  UNSUPPORTED = 801,
  IN_CAPTURE = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURED_EVENT = 907,
};

#define REFUSE(code, why) return refuse(code, __func__, why)
#define TRY(call)       \
  do {                  \
    int code_ = (call); \
    if (code_ != OK) {  \
      return code_;     \
    }                   \
  } while (0)

// A "GPU" is numbered as NVML numbers it, and a "device" as CUDA does after CUDA_VISIBLE_DEVICES.
typedef struct {
  const char *key;
  int arch;
  int sm_count;
  int shared_bytes;
  size_t memory_bytes;
  char name[64];
} Model;

// One item of a stream: a callback, a copy, a fill, or only the passing of time.
typedef struct {
  void (*callback)(void *);
  void *argument;
  void *target;
  const void *source;
  size_t size_bytes;
  int fill;
  double duration_us;
  const char *launch;  // its line in the record of launches, if it has one
} Work;

typedef struct {
  Work *items;
  size_t item_count;
  int device;
  int capture_mode;
  bool invalidated;
  int references;  // a graph and its instances are one object
  unsigned long long id;
} Graph;

typedef struct {
  int device;
  int priority;
  Graph *capture;
  bool began_capture;
} Stream;

enum { PINNED_HOST = -1, NOWHERE = -2 };

// For Python, through ctypes.
void stand_in_log(const char *kind, const char *detail);
void stand_in_fault(const char *why);
int stand_in_device_of(const void *address);
int stand_in_enqueue(void *stream, void (*callback)(void *), void *argument, double duration_us);
int stand_in_launch(void *stream, const char *description, double duration_us);
bool stand_in_is_timing(void);

// For the stubs that build.py writes.
int stand_in_missing(const char *call);

// The library is preloaded, so any other name that it exported would replace that name in every other library.
#pragma GCC visibility push(hidden)

// errors.c
extern int sticky_error;
void record_launch(const char *description);
int refuse(int code, const char *call, const char *why);

// machine.c
extern Model model;
extern int gpu_count;
extern int device_count;
extern int gpu_of_device[MOST_GPUS];
long setting(const char *name, long otherwise);
int find_devices(void);
CUuuid gpu_uuid(int gpu);
void gpu_uuid_text(int gpu, char text[UUID_TEXT_BYTES]);

// contexts.c
extern __thread int current_device;
extern __thread bool context_is_bound;
int enter_runtime(void);

// ledger.c
size_t used_bytes(int gpu);
bool charge(int device, size_t size_bytes);
void refund(int device, size_t size_bytes);

// host_memory.c
bool is_too_large_to_touch(size_t size_bytes);
void cap_host_memory(void);

// streams.c
extern double clock_us[MOST_GPUS];
extern bool timer_was_just_recorded;
Stream *stream_of(void *handle);
Stream *next_capturing_stream(Stream *previous);
void run_work(const Work *work, int device);
int enqueue(void *stream, Work work);

// graphs.c
int forbid_in_capture(const char *call);

#pragma GCC visibility pop
