// Loading and launching kernels. A launch is checked, and then only takes time.
#include "stand_in.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void *stream;
  const char *name;  // known only for the kernels that were loaded through the driver
} Launch;

typedef struct {
  int device;
  size_t size_bytes;
  char image[];
} Module;

typedef struct {
  int device;
  int most_shared_bytes;
  const char *name;
} Function;

static bool is_within(unsigned extent, unsigned most) { return extent >= 1 && extent <= most; }

static int launch_kernel(const char *call, Launch launch, size_t most_shared_bytes) {
  TRY(enter_runtime());
  if (stream_of(launch.stream)->device != current_device) {
    return refuse(INVALID_HANDLE, call, "the stream is on another device");
  }
  dim3 grid = launch.grid;
  if (!is_within(grid.x, MOST_GRID_X) || !is_within(grid.y, MOST_GRID_Y_OR_Z) || !is_within(grid.z, MOST_GRID_Y_OR_Z)) {
    return refuse(INVALID_VALUE, call, "the grid is out of range");
  }
  if (!is_within(launch.block.x * launch.block.y * launch.block.z, MOST_THREADS_PER_BLOCK)) {
    return refuse(INVALID_VALUE, call, "the block is out of range");
  }
  if (launch.shared_bytes > most_shared_bytes) {
    return refuse(INVALID_VALUE, call, "too much shared memory");
  }
  return stand_in_launch(launch.stream, launch.name, LAUNCH_US);
}

// ---- The runtime's calls, for the kernels that are compiled into torch and vLLM

static __thread Launch pushed_launch;  // what stood between <<< and >>>

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pushed_launch = (Launch){grid, block, shared_bytes, stream};
  return OK;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pushed_launch.grid;
  *block = pushed_launch.block;
  *shared_bytes = pushed_launch.shared_bytes;
  *stream = pushed_launch.stream;
  return OK;
}

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}

int __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return OK;
}

int cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes, void *stream) {
  return launch_kernel(__func__, (Launch){grid, block, shared_bytes, stream}, model.shared_bytes);
}

int __cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes, void *stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

int cudaLaunchKernelExC(const cudaLaunchConfig_t *config, void *function, void **arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                          config->stream);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, void *function) {
  TRY(enter_runtime());
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = MOST_THREADS_PER_BLOCK,
      .numRegs = 32,
      .ptxVersion = model.arch,
      .binaryVersion = model.arch,
  };
  return OK;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
  *blocks = 2;
  return OK;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}

int cudaOccupancyMaxActiveClusters(int *clusters) {
  *clusters = model.sm_count / 2;
  return OK;
}

// ---- The driver's calls, for the kernels that Triton builds

static int arch_of(const Elf64_Ehdr *cubin) {
  int shift = cubin->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;  // the field moved in that version of the format
  return (cubin->e_flags >> shift) & 0xff;
}

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
  if (!context_is_bound) {
    REFUSE(NO_CONTEXT, "no context is current");
  }
  size_t size_bytes = 0;  // for the kernels that torch compiles at run time, which the stand-in's NVRTC leaves empty
  if (memcmp(image, ELFMAG, SELFMAG) == 0) {
    const Elf64_Ehdr *cubin = image;
    if (arch_of(cubin) != model.arch) {
      REFUSE(NO_BINARY, "built for another architecture");
    }
    size_bytes = cubin->e_shoff;  // the kernels' names come before the section headers
  }
  if (next_capturing_stream(NULL)) {
    stand_in_log("late load", "a module was loaded during a capture");
  }
  Module *module = malloc(sizeof(Module) + size_bytes);
  module->device = current_device;
  module->size_bytes = size_bytes;
  memcpy(module->image, image, size_bytes);
  *handle = (CUmodule)module;
  return sticky_error;
}

// Inductor's own launcher loads its kernels from files.
CUresult cuModuleLoad(CUmodule *handle, const char *path) {
  int file = open(path, O_RDONLY | O_CLOEXEC);
  size_t size_bytes = lseek(file, 0, SEEK_END);
  void *image = mmap(NULL, size_bytes, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (image == MAP_FAILED) {
    REFUSE(NOT_FOUND, path);
  }
  CUresult code = cuModuleLoadData(handle, image);
  munmap(image, size_bytes);
  return code;
}

CUresult cuModuleUnload(CUmodule handle) {
  free(handle);
  return OK;
}

CUresult cuModuleGetFunction(CUfunction *handle, CUmodule module_handle, const char *name) {
  Module *module = (Module *)module_handle;
  if (module->size_bytes && !memmem(module->image, module->size_bytes, name, strlen(name) + 1)) {
    REFUSE(NOT_FOUND, name);
  }
  Function *function = malloc(sizeof(Function));
  *function = (Function){.device = module->device, .most_shared_bytes = DEFAULT_SHARED_BYTES, .name = strdup(name)};
  *handle = (CUfunction)function;
  stand_in_log("load", name);
  return OK;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS_PER_BLOCK : 0;
  return OK;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  if (attribute >= CU_FUNC_ATTRIBUTE_MAX) {
    return INVALID_VALUE;  // not logged, because Triton 3.9 probes for a later driver's attribute
  }
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    if (value > model.shared_bytes) {
      REFUSE(INVALID_VALUE, "more shared memory than the device has");
    }
    ((Function *)handle)->most_shared_bytes = value;
  }
  return OK;
}

CUresult cuFuncSetCacheConfig(CUfunction handle, CUfunc_cache config) { return OK; }

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
  Function *function = (Function *)handle;
  if (!context_is_bound) {
    REFUSE(NO_CONTEXT, "no context is current");
  }
  if (function->device != current_device) {
    REFUSE(INVALID_HANDLE, "the kernel was loaded on another device");
  }
  Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, function->name};
  return launch_kernel(__func__, launch, function->most_shared_bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **arguments, void **extra) {
  return cuLaunchKernel(handle, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments,
                        extra);
}
