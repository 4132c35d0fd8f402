// Which GPUs the machine has, and which of them this process sees.
#include "stand_in.h"

#include <pthread.h>

static const Model MODELS[] = {
    {.key = "H100", .arch = 90, .sm_count = 132, .shared_bytes = 232448, .memory_bytes = 81079 * MIB},
    {.key = "H200", .arch = 90, .sm_count = 132, .shared_bytes = 232448, .memory_bytes = 143156 * MIB},
    {.key = "A100", .arch = 80, .sm_count = 108, .shared_bytes = 166912, .memory_bytes = 81153 * MIB},
    {.key = "L40S", .arch = 89, .sm_count = 142, .shared_bytes = 101376, .memory_bytes = 45589 * MIB},
    {.key = "B200", .arch = 100, .sm_count = 148, .shared_bytes = 232448, .memory_bytes = 182632 * MIB},
};

Model model;
int gpu_count;
int device_count;
int gpu_of_device[MOST_GPUS];

long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text && *text ? atol(text) : otherwise;
}

CUuuid gpu_uuid(int gpu) {
  CUuuid uuid = {0};
  uuid.bytes[0] = gpu + 1;
  return uuid;
}

void gpu_uuid_text(int gpu, char text[UUID_TEXT_BYTES]) {
  unsigned char first_byte = gpu_uuid(gpu).bytes[0];
  snprintf(text, UUID_TEXT_BYTES, "GPU-%02x000000-0000-0000-0000-000000000000", first_byte);
}

static Model chosen_model(void) {
  const char *key = getenv("REHEARSE_GPU");
  if (!key || !*key) {
    return MODELS[0];
  }
  for (size_t i = 0; i < COUNT(MODELS); i++) {
    if (strcasecmp(key, MODELS[i].key) == 0) {
      return MODELS[i];
    }
  }
  fprintf(stderr, "rehearse: REHEARSE_GPU is %s. Choose H100, H200, A100, L40S or B200.\n", key);
  exit(2);
}

// The GPU that an entry of CUDA_VISIBLE_DEVICES names, by its index or the start of its UUID; -1 for none.
static int gpu_named(const char *entry) {
  for (int gpu = 0; gpu < gpu_count; gpu++) {
    char uuid[UUID_TEXT_BYTES];
    gpu_uuid_text(gpu, uuid);
    if (strlen(entry) > strlen("GPU-") && strncmp(entry, uuid, strlen(entry)) == 0) {
      return gpu;
    }
  }
  char *end;
  long index = strtol(entry, &end, 10);
  return end != entry && index >= 0 && index < gpu_count ? index : -1;
}

static void read_visible_devices(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  char *list = strdup(visible ? visible : "0,1,2,3,4,5,6,7");
  char *rest = list;
  while (rest && device_count < gpu_count) {
    int gpu = gpu_named(strsep(&rest, ","));
    if (gpu < 0) {
      break;  // as CUDA does, at the first entry that it does not know
    }
    gpu_of_device[device_count++] = gpu;
  }
  free(list);
}

static void read_settings(void) {
  model = chosen_model();
  model.memory_bytes = setting("REHEARSE_MIB", model.memory_bytes / MIB) * MIB;
  // Caches, exports and reports are keyed by this name, which is all that keeps them from passing for real ones.
  snprintf(model.name, sizeof model.name, "Stand-in %s with made-up timings", model.key);
  gpu_count = setting("REHEARSE_GPUS", 1);
  if (gpu_count > MOST_GPUS) {
    gpu_count = MOST_GPUS;
  }
  read_visible_devices();
}

// Reads the settings on first use, as CUDA does, so that a process can still change its environment before then.
int find_devices(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_settings);
  return device_count ? OK : NO_DEVICE;
}
