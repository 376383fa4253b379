// What the launch code passes to the kernels. NVRTC compiles this too, so it includes nothing.
#pragma once

namespace rnnx::cuda {

// Rows are listed longest first, and their steps stay where the caller put them.
struct Row {
  int index, start, length;
};

// A persistent kernel advances this many rows together, in fp32 and in fp16.
constexpr int kSingleRows = 4, kHalfRows = 8;
// A hidden unit is served by this many neighbouring threads.
constexpr int kLanesPerUnit = 4;
// A cluster's blocks each keep two 64-bit barriers in shared memory.
constexpr int kClusterBarrierWords = 4;
// A block has this many threads in the kernels that are not persistent.
constexpr int kBlockThreads = 128;
// A block of `embed` handles this many tokens.
constexpr int kEmbedTokens = 8;

struct EmbedArguments {
  const int* ids;  // Null takes the whole vocabulary in order.
  const float* embedding;
  const float* weight;  // [depth][columns]
  float* gates;         // [tokens][columns]
  int tokens, vocabulary, depth, columns;
};

struct PackArguments {
  const float* weight;  // [directions][gates][hidden][hidden]
  unsigned* packed;
};

struct LayerArguments {
  const Row* rows;
  const int* ids;      // If not null, `gates` is a table of the vocabulary.
  const float* gates;  // [tokens][directions][gates][hidden], with no bias.
  const float* bias;   // [directions][4][hidden]
  const float* first;  // [directions][hidden]
  float* states;       // [tokens][directions][hidden]
  int count, vocabulary, directions, hidden;
};

struct PersistentArguments {
  LayerArguments layer;
  const unsigned* packed;
  const int* next_tile;  // For each tile, the one that its cluster takes next, or -1.
};

struct StepArguments {
  LayerArguments layer;
  const float* products;  // [directions][rows][gates][hidden]
  float *h, *c;           // [directions][rows][hidden]
  int step, live;         // Step -1 sets the first state.
};

struct HeadArguments {
  const Row* rows;
  const int* ids;  // The input is either `ids` with `embedding`, or `features`.
  const float* embedding;
  const float* features;
  const float* states;
  const float* attention;  // Null unless the head is attention.
  const float* weight;     // [width][outputs]; null where there is no linear layer.
  const float* bias;
  float* alpha;   // [tokens]
  float* pooled;  // [rows][width]; null where the output is per step.
  float* output;  // Null where not wanted.
  int* faults;    // For each row, whether its input is out of range; null if the host has checked.
  float largest;  // The largest magnitude that a feature may have.
  int vocabulary, input_size, hidden, directions, sum, width, appended, outputs;
  int tanh_states, tanh_pooled;
  int padded;  // The steps that each row has room for, or 0.
};

}  // namespace rnnx::cuda
