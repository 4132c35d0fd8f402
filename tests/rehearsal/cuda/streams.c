// Streams. Work runs as soon as it is queued, and moves its device's clock on, unless the stream is capturing.
#include "stand_in.h"

#define MOST_STREAMS 4096

double clock_us[MOST_GPUS];
bool timer_was_just_recorded;
static Stream default_streams[MOST_GPUS];
static Stream streams[MOST_STREAMS];
static size_t stream_count;

Stream *stream_of(void *handle) {
  if (handle != NULL && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return handle;
  }
  default_streams[current_device].device = current_device;
  return &default_streams[current_device];
}

// For loops: start with NULL, and stop at NULL.
Stream *next_capturing_stream(Stream *previous) {
  for (Stream *stream = previous ? previous + 1 : streams; stream < streams + stream_count; stream++) {
    if (stream->capture) {
      return stream;
    }
  }
  return NULL;
}

void run_work(const Work *work, int device) {
  clock_us[device] += work->duration_us;
  if (sticky_error) {
    return;
  }
  if (work->launch) {
    record_launch(work->launch);
  }
  if (work->callback) {
    work->callback(work->argument);
    return;
  }
  if (work->size_bytes == 0 || is_too_large_to_touch(work->size_bytes)) {
    return;
  }
  if (work->source) {
    memmove(work->target, work->source, work->size_bytes);
  } else {
    memset(work->target, work->fill, work->size_bytes);
  }
}

static int record(Graph *graph, Work work) {
  if (graph->invalidated) {
    return refuse(CAPTURE_INVALIDATED, "cudaLaunchKernel", "the capture has already failed");
  }
  work.launch = work.launch ? strdup(work.launch) : NULL;
  graph->items = realloc(graph->items, (graph->item_count + 1) * sizeof work);
  graph->items[graph->item_count++] = work;
  return OK;
}

int enqueue(void *handle, Work work) {
  Stream *stream = stream_of(handle);
  if (stream->capture) {
    return record(stream->capture, work);
  }
  // CUDA allows this, but the graph will lack the work. A callback only follows a launch that was logged already.
  if (next_capturing_stream(NULL) && !work.callback) {
    stand_in_log("uncaptured work", "queued on another stream during a capture");
  }
  timer_was_just_recorded = false;
  run_work(&work, stream->device);
  return OK;
}

int stand_in_enqueue(void *stream, void (*callback)(void *), void *argument, double duration_us) {
  return enqueue(stream, (Work){.callback = callback, .argument = argument, .duration_us = duration_us});
}

// For a kernel that Python stands in for.
int stand_in_launch(void *stream, const char *description, double duration_us) {
  return enqueue(stream, (Work){.launch = description, .duration_us = duration_us});
}

int cudaLaunchHostFunc(void *stream, void (*callback)(void *), void *argument) {
  return stand_in_enqueue(stream, callback, argument, 0);
}

int cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
  TRY(enter_runtime());
  if (stream_count >= MOST_STREAMS) {
    REFUSE(NO_MEMORY, "the stand-in has no more streams");
  }
  *stream = &streams[__sync_fetch_and_add(&stream_count, 1)];
  **stream = (Stream){.device = current_device, .priority = priority};
  return OK;
}

int cudaStreamCreate(Stream **stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }

int cudaStreamDestroy(void *stream) { return OK; }

int cudaStreamGetPriority(void *stream, int *priority) {
  *priority = stream_of(stream)->priority;
  return OK;
}

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -5;
  return OK;
}

int cudaStreamSynchronize(void *stream) {
  TRY(enter_runtime());
  Graph *graph = stream_of(stream)->capture;
  if (graph) {
    graph->invalidated = true;
    REFUSE(IN_CAPTURE, "the stream is capturing");
  }
  return forbid_in_capture(__func__);
}

int cudaStreamQuery(void *stream) { return cudaStreamSynchronize(stream); }

int cudaDeviceSynchronize(void) {
  TRY(enter_runtime());
  for (Stream *stream = next_capturing_stream(NULL); stream; stream = next_capturing_stream(stream)) {
    if (stream->device == current_device) {
      return cudaStreamSynchronize(stream);
    }
  }
  return OK;
}
