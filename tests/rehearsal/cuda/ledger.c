// Who holds how much of each GPU's memory. Processes with the same REHEARSE_LEDGER file share their GPUs.
#include "stand_in.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_PROCESSES 256

typedef struct {
  pid_t pid;
  size_t held_bytes[MOST_GPUS];
} Account;

static Account *accounts;
static Account *own_account;
static int ledger_file;
static pthread_mutex_t thread_lock = PTHREAD_MUTEX_INITIALIZER;

static void map_ledger(void) {
  const char *path = getenv("REHEARSE_LEDGER");
  size_t size_bytes = MOST_PROCESSES * sizeof(Account);
  ledger_file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
  bool is_shared = ledger_file >= 0 && ftruncate(ledger_file, size_bytes) == 0;
  int flags = is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  accounts = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, flags, ledger_file, 0);
}

static void open_ledger(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, map_ledger);
}

// A process that was killed cannot close its account, so the accounts of the dead count for nothing.
static bool is_open(const Account *account) { return account->pid && kill(account->pid, 0) == 0; }

static Account *new_account(void) {
  for (int i = 0; i < MOST_PROCESSES; i++) {
    if (!is_open(&accounts[i])) {
      accounts[i] = (Account){.pid = getpid()};
      return &accounts[i];
    }
  }
  fprintf(stderr, "rehearse: more than %d processes use the GPUs\n", MOST_PROCESSES);
  abort();
}

static void lock_ledger(void) {
  open_ledger();
  pthread_mutex_lock(&thread_lock);
  flock(ledger_file, LOCK_EX);
  if (!own_account) {
    own_account = new_account();
  }
}

static void unlock_ledger(void) {
  flock(ledger_file, LOCK_UN);
  pthread_mutex_unlock(&thread_lock);
}

size_t used_bytes(int gpu) {
  open_ledger();
  size_t total_bytes = 0;
  for (int i = 0; i < MOST_PROCESSES; i++) {
    if (is_open(&accounts[i])) {
      total_bytes += accounts[i].held_bytes[gpu];
    }
  }
  return total_bytes;
}

// Takes the memory if it is free, and says whether it was.
bool charge(int device, size_t size_bytes) {
  int gpu = gpu_of_device[device];
  lock_ledger();
  bool fits = used_bytes(gpu) + size_bytes <= model.memory_bytes;
  if (fits) {
    own_account->held_bytes[gpu] += size_bytes;
  }
  unlock_ledger();
  return fits;
}

void refund(int device, size_t size_bytes) {
  lock_ledger();
  own_account->held_bytes[gpu_of_device[device]] -= size_bytes;
  unlock_ledger();
}
