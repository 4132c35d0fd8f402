// Events, which read their device's made-up clock.
#include "stand_in.h"

#define TICK_US 0.032

typedef struct {
  int device;
  bool is_timer;
  bool recorded;
  double time_us;
  Graph *capture;
} Event;

// Whether the replay that is running came straight after a timing event.
bool stand_in_is_timing(void) { return timer_was_just_recorded; }

int cudaEventCreateWithFlags(Event **event, unsigned flags) {
  TRY(enter_runtime());
  *event = malloc(sizeof(Event));
  **event = (Event){.device = current_device, .is_timer = !(flags & cudaEventDisableTiming)};
  return OK;
}

int cudaEventCreate(Event **event) { return cudaEventCreateWithFlags(event, 0); }

int cudaEventDestroy(Event *event) {
  free(event);
  return OK;
}

int cudaEventRecord(Event *event, void *handle) {
  TRY(enter_runtime());
  Stream *stream = stream_of(handle);
  if (stream->device != event->device) {
    REFUSE(INVALID_HANDLE, "the event and the stream are on different devices");
  }
  int ticks = 16 + rand() % 8;  // jitter, so that samples have a spread
  clock_us[event->device] += ticks * TICK_US;
  event->time_us = clock_us[event->device];
  event->recorded = true;
  event->capture = stream->capture;
  timer_was_just_recorded = event->is_timer;
  return OK;
}

int cudaEventRecordWithFlags(Event *event, void *stream, unsigned flags) { return cudaEventRecord(event, stream); }

int cudaEventSynchronize(Event *event) {
  if (event->capture) {
    REFUSE(CAPTURED_EVENT, "the event was recorded in a capture");
  }
  timer_was_just_recorded = false;
  TRY(sticky_error);
  return forbid_in_capture(__func__);
}

int cudaEventQuery(Event *event) { return cudaEventSynchronize(event); }

int cudaEventElapsedTime(float *elapsed_ms, Event *start, Event *end) {
  if (!start->is_timer || !end->is_timer) {
    REFUSE(INVALID_HANDLE, "an event was created without timing");
  }
  if (!start->recorded || !end->recorded) {
    REFUSE(INVALID_HANDLE, "an event was never recorded");
  }
  if (start->device != end->device) {
    REFUSE(INVALID_HANDLE, "the events are on different devices");
  }
  *elapsed_ms = (end->time_us - start->time_us) / 1000;
  return sticky_error;
}

// A stream that waits for an event of a capture in progress joins that capture.
int cudaStreamWaitEvent(void *waiting, Event *event, unsigned flags) {
  for (Stream *stream = next_capturing_stream(NULL); stream; stream = next_capturing_stream(stream)) {
    if (stream->capture == event->capture) {
      stream_of(waiting)->capture = event->capture;
    }
  }
  return sticky_error;
}
