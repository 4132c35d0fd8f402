// A GPU's 80 GiB can be allocated but not touched, so a process is ended before the host runs short.
#include "stand_in.h"

#include <pthread.h>
#include <unistd.h>

#define DEFAULT_CAP_MIB 3000
#define DEFAULT_LARGE_MIB 128
#define CHECK_INTERVAL_US 50000
#define EXIT_STATUS 70

static size_t cap_bytes;

// Touching a range takes as much of the host's memory.
bool is_too_large_to_touch(size_t size_bytes) {
  return size_bytes >= setting("REHEARSE_LARGE_MIB", DEFAULT_LARGE_MIB) * MIB;
}

// Pages that come from files are left out, because the system can drop them.
static size_t anonymous_bytes(void) {
  FILE *file = fopen("/proc/self/statm", "re");
  if (!file) {
    return 0;
  }
  size_t resident_pages;
  size_t file_pages;
  int field_count = fscanf(file, "%*u %zu %zu", &resident_pages, &file_pages);
  fclose(file);
  return field_count == 2 ? (resident_pages - file_pages) * getpagesize() : 0;
}

static void *watch(void *unused) {
  while (anonymous_bytes() <= cap_bytes) {
    usleep(CHECK_INTERVAL_US);
  }
  fputs("rehearse: the process holds more than REHEARSE_HOST_MIB of host memory\n", stderr);
  _exit(EXIT_STATUS);
}

static void start_watching(void) {
  cap_bytes = setting("REHEARSE_HOST_MIB", DEFAULT_CAP_MIB) * MIB;
  pthread_t watcher;
  pthread_create(&watcher, NULL, watch, NULL);
}

void cap_host_memory(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_watching);
}
