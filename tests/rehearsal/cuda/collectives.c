// NCCL, as the engines call it themselves. A communicator holds nothing, and a collective moves nothing.
#include "stand_in.h"

#define VERSION 23007
#define UNIQUE_ID_BYTES 128
#define SUCCEEDS(name) \
  int name(void) { return OK; }

int ncclGetVersion(int *version) {
  *version = VERSION;
  return OK;
}

const char *ncclGetErrorString(int code) { return "an error of the stand-in: see REHEARSE_LOG"; }

const char *ncclGetLastError(void *communicator) { return ""; }

int ncclGetUniqueId(char *id) {
  memset(id, 1, UNIQUE_ID_BYTES);
  return OK;
}

int ncclCommInitRank(void **communicator) {
  *communicator = &model;
  return OK;
}

SUCCEEDS(ncclAllGather)
SUCCEEDS(ncclAllReduce)
SUCCEEDS(ncclBroadcast)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommQueryProperties)
SUCCEEDS(ncclCommResume)
SUCCEEDS(ncclCommSuspend)
SUCCEEDS(ncclCommWindowDeregister)
SUCCEEDS(ncclCommWindowRegister)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclRecv)
SUCCEEDS(ncclReduce)
SUCCEEDS(ncclReduceScatter)
SUCCEEDS(ncclSend)
