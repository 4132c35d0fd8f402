// Asks FlashInfer's own host code for workspace sizes: one case on each line of standard input, one answer on each
// line of standard output. flashinfer_workspace.py builds it, and says what is real and what is replaced.
#include <iostream>

#include "moe_kernels.h"
#include "tensorrt_llm/common/dataType.h"
#include "tensorrt_llm/common/workspace.h"
#include "definitions.inc"

using namespace tensorrt_llm::kernels::cutlass_kernels;
using nvinfer1::DataType;

struct Case {
  std::string precision;
  int arch, hidden, intermediate, experts, top_k, ep_size, is_gated, fuses_finalize, tokens;
  size_t scratch_bytes;
} asked;

// ---- What would need a GPU, or every CUTLASS kernel compiled

extern "C" cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }

extern "C" cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? asked.arch / 10 : asked.arch % 10;
  return cudaSuccess;
}

#define GEMM_RUNNER(result)                                                         \
  template <class T, class W, class O, class S, bool M, Sm90Wfp4Afp8ScaleMode Mode> \
  result tensorrt_llm::kernels::cutlass_kernels::MoeGemmRunner<T, W, O, S, M, Mode>

GEMM_RUNNER()::MoeGemmRunner() { sm_ = asked.arch; }
GEMM_RUNNER(int)::getSM() const { return sm_; }
GEMM_RUNNER(bool)::supportsTmaWarpSpecialized(int) { return asked.precision != "fp8_block"; }
GEMM_RUNNER(size_t)::getMaxWorkspaceSize(int) const { return asked.scratch_bytes; }

// ---- As flashinfer_cutlass_fused_moe_binding.cu calls it

template <class Runner>
void answer(DataType input_type, DataType weight_type) {
  Runner &runner = *new Runner;  // a new one, since block FP8 remembers its largest batch
  runner.use_fused_finalize_ = asked.fuses_finalize;
  bool is_block_scaled = asked.precision == "fp8_block";
  bool is_mixed = weight_type == DataType::kUINT8;
  bool has_mxfp8_input = asked.precision == "mxfp4" && !is_mixed;
  auto activation = asked.is_gated ? ActivationType::Swiglu : ActivationType::Relu2;
  MOEParallelismConfig ranks(1, 0, asked.ep_size, 0);

  size_t parts[] = {runner.getWorkspaceSize(asked.tokens, asked.hidden, asked.intermediate, asked.experts, asked.top_k,
                                            activation, ranks, false, is_block_scaled, has_mxfp8_input, false, is_mixed),
                    sizeof(int) * asked.top_k * asked.tokens};
  std::cout << tensorrt_llm::common::calculateTotalWorkspaceSize(parts, 2);

  for (auto gemm : {MoeGemmId::GEMM_1, MoeGemmId::GEMM_2}) {
    GemmProfilerBackend profiler;
    profiler.init(runner, gemm, input_type, weight_type, DataType::kBF16, asked.experts, asked.top_k, asked.hidden,
                  asked.hidden, asked.intermediate, is_mixed ? 32 : -1, activation, false, false, false, false, ranks,
                  false, has_mxfp8_input);
    std::cout << ' ' << (is_block_scaled ? 0 : profiler.getWorkspaceSize(asked.tokens));  // it has no tactics to time
  }
  std::cout << '\n';
}

int main() {
  using Bf16 = __nv_bfloat16;
  using Fp8 = __nv_fp8_e4m3;
  while (std::cin >> asked.precision >> asked.arch >> asked.hidden >> asked.intermediate >> asked.experts >>
         asked.top_k >> asked.ep_size >> asked.is_gated >> asked.fuses_finalize >> asked.tokens >>
         asked.scratch_bytes) {
    if (asked.precision == "bf16") {
      answer<CutlassMoeFCRunner<Bf16, Bf16>>(DataType::kBF16, DataType::kBF16);
    } else if (asked.precision == "fp8") {
      answer<CutlassMoeFCRunner<Fp8, Fp8, Bf16, Fp8, Bf16>>(DataType::kFP8, DataType::kFP8);
    } else if (asked.precision == "fp8_block") {
      answer<CutlassMoeFCRunner<Bf16, Fp8>>(DataType::kBF16, DataType::kFP8);
    } else if (asked.precision == "nvfp4") {
      answer<CutlassMoeFCRunner<Fp4Type, Fp4Type, Bf16, Fp4Type, Bf16>>(DataType::kINT64, DataType::kINT64);
    } else if (asked.arch == 90) {
      answer<CutlassMoeFCRunner<Bf16, Fp4Type>>(DataType::kBF16, DataType::kUINT8);
    } else {
      answer<CutlassMoeFCRunner<Fp8, Fp4Type, Bf16, Fp8, Bf16>>(DataType::kFP8, DataType::kINT64);
    }
  }
}
