// This file is compiled once for each instruction set, which RNNX_ISA names.
#include "cpu/kernels.hpp"

#include "cpu/attention.hpp"
#include "cpu/cells.hpp"
#include "cpu/quantized.hpp"

namespace rnnx::cpu {

template <typename Fit>
static constexpr Activations kActivations = {
    {lstm<Fit>, gru<Fit>, tanh_rnn<Fit>, relu_rnn}, reset<Fit>, attend<Fit>};

const Kernels RNNX_ISA = {RNNX_NAME,           kLanes,
                          kTileVectors,        matmul,
                          kIntegers<InInt8>,   kIntegers<InInt16>,
                          kActivations<Exact>, kActivations<Coarse>};

}  // namespace rnnx::cpu
