// The arithmetic of one instruction set, as a table of functions over plain pointers.
//
// Nothing inline may live here. The linker keeps one copy of an inline function, and it could be
// the one that was compiled for AVX-512.
//
// A row's arithmetic, and its order, never depend on the other rows of a call, so a sequence
// gives the same bits in any batch. Kernels other than matmul read and write whole vectors, so
// up to one vector past a row's end must be addressable.
#pragma once

#include <cstddef>

namespace rnnx::cpu {

// A weight matrix, transposed and cut into panels of whole vectors of columns. Panel p is vectors
// starts[p] to starts[p + 1], stored as [depth][vectors][lanes], so a product reads it in order.
struct Panels {
  const float* weight;
  const float* bias;
  const size_t* starts;
  size_t count, depth;
  // The rest is for integers. Then `weight` holds words of several integers, and `depth` counts
  // those.
  const float* scale;
  const float* offset;       // The int32 values that cancel Integers::zero.
  const float* input_scale;  // What multiplies each input before it is rounded.
};

// out[i] = bias + rows[i] x weight, over some of the sum's terms.
//
// It is two sums, each taken in order, that are then added. The lower one starts from the bias and
// takes terms `first` to `split`, and the upper one starts from zero and goes on to `end`. A sum
// with no terms is left out.
struct Product {
  const float* const* rows;
  size_t count;
  float* out;
  size_t stride;  // The distance between the rows of `out`.
  size_t first, split, end;
  bool reverse = false;  // Takes the panels last to first, to start on cached ones.
  // A single row may bring what its lower sum starts from, and an upper sum that is complete.
  const float *lower = nullptr, *upper = nullptr;
  // For integers, scratch space of depth + kExtraWords words per row. The product leaves each row's
  // scale in the first of them.
  float* room = nullptr;
};

constexpr size_t kExtraWords = 16;

// A cell works on this many rows at once, whose gates stay in L1.
constexpr size_t kCellRows = 4;

// One time step of the live rows, for some slices of the hidden units. Gates lie slice after slice,
// and within a slice gate after gate, unpadded.
struct Step {
  size_t rows;
  const float* const* input;     // Each row's input gates.
  const float* const* upcoming;  // The next step's input gates, to prefetch.
  size_t upcoming_rows;          // The number of rows in `upcoming`.
  float* const* out;             // A second destination for h, or null. It is not overrun.
  bool add;                      // Whether h is added to `out` instead of stored.

  const size_t* bounds;  // Slice s is units bounds[s] to bounds[s + 1].
  size_t slices;
  const float* recurrent;   // Each row's recurrent gates.
  size_t recurrent_stride;  // The distance between their rows.
  float* scratch;           // Room for kCellRows states.
  const float* previous;
  float* h;
  float* c;  // An LSTM's cell states, or more scratch space for a GRU.
  size_t state_stride;
  bool reset_first;
};

struct Activations {
  void (*cells[4])(const Step& step);  // These are in the order of Cell.
  // A GRU that resets first takes two calls, with a product between them. This one leaves the reset
  // state in `h`.
  void (*reset)(const Step& step);

  // alpha = softmax(weight . tanh(states)) and pooled = tanh(alpha . states), over one sequence.
  // Either tanh may be left out. `weight` is padded with zeros.
  void (*attend)(const float* states, size_t length, size_t stride, size_t width,
                 const float* weight, bool tanh_states, bool tanh_pooled, float* alpha,
                 float* pooled);
};

// In int8, a row's largest magnitude becomes this, and so does that of each column of weights.
constexpr float kInt8Largest = 127;
// In int16 their Euclidean norms become these, whose product bounds a sum, by the Cauchy-Schwarz
// inequality. It stays below 2^31 even if all of kDeepest terms are rounded up.
constexpr float kInt16InputNorm = 32500, kInt16WeightNorm = 65000;
constexpr size_t kDeepest = 1 << 16;

struct Integers {
  size_t per_word;  // The number of weights in a 32-bit word.
  int zero;         // The integer that represents an activation of zero.
  void (*matmul)(const Panels& panels, const Product& product);
};

struct Kernels {
  const char* name;
  size_t lanes, panel_vectors;
  void (*matmul)(const Panels& panels, const Product& product);
  Integers int8, int16;
  Activations exact, coarse;  // fp32 uses `exact`, and the integers use `coarse`.
};

extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni;

// Returns the named instruction set's kernels, or the best supported ones if `name` is null.
const Kernels& choose_kernels(const char* name);

}  // namespace rnnx::cpu
