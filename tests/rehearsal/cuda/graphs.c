// Capturing a stream's work, and replaying it.
#include "stand_in.h"

static __thread int thread_capture_mode = cudaStreamCaptureModeGlobal;

// For the calls that CUDA forbids while any stream captures, unless the thread or the capture is relaxed.
int forbid_in_capture(const char *call) {
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) {
    return OK;
  }
  for (Stream *stream = next_capturing_stream(NULL); stream; stream = next_capturing_stream(stream)) {
    if (stream->capture->capture_mode != cudaStreamCaptureModeRelaxed) {
      stream->capture->invalidated = true;
      return refuse(IN_CAPTURE, call, "called during a capture");
    }
  }
  return OK;
}

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int previous = thread_capture_mode;
  thread_capture_mode = *mode;
  *mode = previous;
  return OK;
}

int cudaStreamBeginCapture(void *handle, int mode) {
  static unsigned long long capture_count;
  TRY(enter_runtime());
  Stream *stream = stream_of(handle);
  if (stream != handle) {
    REFUSE(IN_CAPTURE, "the default stream cannot capture");
  }
  if (stream->capture) {
    REFUSE(ILLEGAL_STATE, "the stream is already capturing");
  }
  Graph *graph = malloc(sizeof(Graph));
  *graph = (Graph){.device = stream->device, .capture_mode = mode, .references = 1, .id = ++capture_count};
  stream->capture = graph;
  stream->began_capture = true;
  return OK;
}

int cudaStreamEndCapture(void *handle, Graph **captured) {
  Stream *origin = stream_of(handle);
  Graph *graph = origin->capture;
  if (!origin->began_capture) {
    REFUSE(ILLEGAL_STATE, "the stream began no capture");
  }
  origin->began_capture = false;
  for (Stream *stream = next_capturing_stream(NULL); stream; stream = next_capturing_stream(stream)) {
    if (stream->capture == graph) {
      stream->capture = NULL;
    }
  }
  if (graph->invalidated) {
    *captured = NULL;
    REFUSE(CAPTURE_INVALIDATED, "the capture failed earlier");
  }
  if (graph->item_count == 0) {
    stand_in_log("empty graph", "nothing was captured");
  }
  *captured = graph;
  return sticky_error;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  TRY(enter_runtime());
  Graph *graph = stream_of(stream)->capture;
  if (!graph) {
    *status = cudaStreamCaptureStatusNone;
  } else if (graph->invalidated) {
    *status = cudaStreamCaptureStatusInvalidated;
  } else {
    *status = cudaStreamCaptureStatusActive;
  }
  return OK;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, Graph **capture, void *dependencies,
                             void *edges, size_t *dependency_count) {
  Graph *graph = stream_of(stream)->capture;
  if (graph && id) {
    *id = graph->id;
  }
  if (graph && capture) {
    *capture = graph;
  }
  if (dependency_count) {
    *dependency_count = 0;
  }
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(Graph *graph, void *nodes, size_t *count) {
  *count = graph->item_count;
  return OK;
}

int cudaGraphInstantiateWithFlags(Graph **instance, Graph *graph, unsigned long long flags) {
  graph->references++;
  *instance = graph;
  return enter_runtime();
}

int cudaGraphDestroy(Graph *graph) {
  graph->references--;
  if (graph->references == 0) {
    for (size_t i = 0; i < graph->item_count; i++) {
      free((char *)graph->items[i].launch);
    }
    free(graph->items);
    free(graph);
  }
  return OK;
}

int cudaGraphExecDestroy(Graph *instance) {
  TRY(forbid_in_capture(__func__));
  return cudaGraphDestroy(instance);
}

int cudaGraphLaunch(Graph *instance, void *stream) {
  TRY(enter_runtime());
  if (stream_of(stream)->capture) {
    REFUSE(IN_CAPTURE, "a graph was replayed into a capture");
  }
  for (size_t i = 0; i < instance->item_count; i++) {
    run_work(&instance->items[i], instance->device);
  }
  timer_was_just_recorded = false;
  return OK;
}
