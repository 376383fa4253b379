// A whole layer in one launch, with its recurrent weights on the chip throughout.
//
// The grid's y is the direction. A cluster of RNNX_BLOCKS blocks (often one) takes a tile of rows
// of like length through all their steps, then the next tile that the host has dealt it. Each block
// has RNNX_UNITS hidden units, and each unit four lanes of a warp. A word is a float or two halves,
// and lane j keeps words j, j + 4, ... of each of its unit's gates: the first RNNX_HELD in
// registers, and the rest in shared memory.
//
// That one layout suits both precisions. In fp32 the four lanes add up their partial sums, and lane
// j is left with the gates of row j. In fp16 it is the tensor cores' own layout, which leaves lane
// j with the gates of rows 2j and 2j + 1. Either way the cell runs from registers.
//
// Every block has the whole hidden state in shared memory, as [word][row]. There are two copies,
// one read and one written, so a step needs one barrier. Shared memory holds a cluster's two
// barriers, then those copies, then the weights.
#include "cell.cuh"

constexpr bool kHalf = RNNX_HALF;
constexpr int kHidden = RNNX_HIDDEN, kBlocks = RNNX_BLOCKS, kUnits = RNNX_UNITS, kHeld = RNNX_HELD;
constexpr int kThreads = kLanesPerUnit * kUnits;
constexpr int kPerWord = kHalf ? 2 : 1;  // The values in a word, and also the rows per lane.
constexpr int kDepth = (kHidden + kLanesPerUnit * kPerWord - 1) / (kLanesPerUnit * kPerWord);
constexpr int kTileRows = kHalf ? kHalfRows : kSingleRows;
constexpr int kStateWords = kBlocks * kUnits / kPerWord * kTileRows;
constexpr int kStateStart = kBlocks > 1 ? kClusterBarrierWords : 0;

__device__ __forceinline__ int own_lane() { return threadIdx.x % kLanesPerUnit; }

__device__ __forceinline__ int own_unit() {
  return blockIdx.x % kBlocks * kUnits + threadIdx.x / kLanesPerUnit;
}

// Packed weights are [direction][block][depth][gate][thread], so that they load coalesced.
__device__ __forceinline__ int packed_index(int i, int gate) {
  const int block = blockIdx.y * kBlocks + blockIdx.x % kBlocks;
  return ((block * kDepth + i) * kGates + gate) * kThreads + threadIdx.x;
}

RNNX_KERNEL(pack, PackArguments, kThreads) {
  for (int i = 0; i < kDepth; ++i) {
    for (int gate = 0; gate < kGates; ++gate) {
      const int row = (blockIdx.y * kGates + gate) * kHidden + own_unit();
      unsigned word = 0;
      for (int part = 0; part < kPerWord; ++part) {
        const int k = (kLanesPerUnit * i + own_lane()) * kPerWord + part;
        const float w = own_unit() < kHidden && k < kHidden ? a.weight[row * kHidden + k] : 0;
        word |= kHalf ? unsigned(to_half(w)) << 16 * part : __float_as_uint(w);
      }
      a.packed[packed_index(i, gate)] = word;
    }
  }
}

// A thread's share of the recurrent weights. It reads only what it stored, so it needs no barrier.
class Weights {
 public:
  __device__ __forceinline__ explicit Weights(const unsigned* packed) {
    RNNX_EACH (i, kHeld) {
      RNNX_EACH (gate, kGates) held_[i][gate] = packed[packed_index(i, gate)];
    }
#pragma unroll 4
    for (int i = kHeld; i < kDepth; ++i) {
      RNNX_EACH (gate, kGates) rest(i, gate) = packed[packed_index(i, gate)];
    }
  }

  __device__ __forceinline__ unsigned at(int i, int gate) const {
    return gate >= kGates ? 0 : i < kHeld ? held_[i][gate] : rest(i, gate);
  }

 private:
  __device__ __forceinline__ static unsigned& rest(int i, int gate) {
    unsigned* weights = shared_memory() + kStateStart + 2 * kStateWords;
    return weights[((i - kHeld) * kGates + gate) * kThreads + threadIdx.x];
  }

  unsigned held_[kHeld][kGates];
};

// Lanes that differ in `bit` each keep one of the two values, and add their partner's.
__device__ __forceinline__ float fold(float low, float high, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, bit);
}

template <int Rows>
__device__ __forceinline__ void multiply(const Weights& weights, const unsigned* state,
                                         float (&u)[kPerWord][kGates]) {
  if constexpr (kHalf) {
    float sums[2][4] = {};
    RNNX_EACH (i, kDepth) {
      const unsigned h = state[(kLanesPerUnit * i + own_lane()) * Rows + threadIdx.x % 32 / 4];
      mma(sums[0], weights.at(i, 0), weights.at(i, 1), h);
      mma(sums[1], weights.at(i, 2), weights.at(i, 3), h);
    }
    RNNX_EACH (row, kPerWord) {
      RNNX_EACH (gate, kGates) u[row][gate] = sums[gate / 2][gate % 2 * 2 + row];
    }
  } else {
    struct alignas(4 * Rows) Column {
      float row[Rows];
    };
    float sums[kGates][kSingleRows] = {};
    RNNX_EACH (i, kDepth) {
      const Column h = reinterpret_cast<const Column*>(state)[kLanesPerUnit * i + own_lane()];
      RNNX_EACH (gate, kGates) {
        const float w = __uint_as_float(weights.at(i, gate));
        RNNX_EACH (row, Rows) sums[gate][row] += w * h.row[row];
      }
    }
    // A single row's terms are added in the same order as a tile's.
    RNNX_EACH (gate, kGates) {
      const float* s = sums[gate];
      const float even = fold(s[0], s[Rows == 1 ? 0 : 2], 2);
      u[0][gate] = fold(even, Rows == 1 ? even : fold(s[1], s[3], 2), 1);
    }
  }
}

// The state of one hidden unit in one row, and its position in that row.
struct Track {
  __device__ __forceinline__ void start(const LayerArguments& a, int row, bool present) {
    left = present && own_unit() < kHidden ? a.rows[row].length : 0;
    h = c = 0;
    if (!left) return;
    token = a.rows[row].start + (blockIdx.y ? left - 1 : 0);
    h = a.first[blockIdx.y * kHidden + own_unit()];
    id = a.ids ? a.ids[token] : 0;
    fetch(a);
  }

  // Loads the next step's gates, and the id after that. The matrix product hides their latency.
  __device__ __forceinline__ void fetch(const LayerArguments& a) {
    const float* gates = gates_of(a, a.ids ? id : token, kHidden) + own_unit();
    RNNX_EACH (gate, kGates) x[gate] = gates[gate * kHidden];
    if (a.ids && left > 1) id = a.ids[token + stride()];
  }

  __device__ __forceinline__ void finish_step(const LayerArguments& a) {
    a.states[(size_t(token) * a.directions + blockIdx.y) * kHidden + own_unit()] = h;
    token += stride();
    if (--left) fetch(a);
  }

  __device__ __forceinline__ static int stride() { return blockIdx.y ? -1 : 1; }

  int left, token, id;
  float h, c, x[kGates];
};

// The two copies of a tile's hidden state. Each round writes one, which the next step reads.
//
// A cluster's own barrier would fence all of the GPU's memory at every step. So each copy has a
// barrier that counts the bytes stored in it. Every warp sends its share only after it has read the
// other copy, so a thread that has seen a round end may overwrite that other copy in any block.
template <int Rows>
class SharedState {
 public:
  __device__ __forceinline__ void open() {
    if constexpr (kBlocks > 1) {
      if (threadIdx.x < 2) init_barrier(barrier(threadIdx.x));
      sync_cluster();  // A block's shared memory exists only once it has started.
    }
  }

  // No block may end while its stores to another are still on their way.
  __device__ __forceinline__ void close() {
    if constexpr (kBlocks > 1) sync_cluster();
  }

  __device__ __forceinline__ unsigned* words() const {
    return shared_memory() + kStateStart + round_ % 2 * kStateWords;
  }

  __device__ __forceinline__ void publish(const Track (&tracks)[kPerWord]) {
    ++round_;
    const int unit = own_unit(), row = own_lane() * kPerWord;
    unsigned* target = words() + unit / kPerWord * Rows + row;
    if constexpr (kBlocks > 1) {
      if (threadIdx.x == 0) expect_bytes(barrier(round_), 4 * kBlocks * kUnits / kPerWord * Rows);
      if constexpr (Rows == 1) __syncwarp();  // The lanes that send nothing have read too.
      unsigned word = __float_as_uint(tracks[0].h);
      if constexpr (kHalf) {
        // A store has 32 bits at least, so two neighbouring units each send one row of both.
        const bool odd = unit % 2;
        const float first = tracks[0].h, second = tracks[kPerWord - 1].h;
        const float other = __shfl_xor_sync(~0u, odd ? first : second, kLanesPerUnit);
        word = to_half(odd ? other : first) | unsigned(to_half(odd ? second : other)) << 16;
        target += odd;
      }
      if (row >= Rows) return;
      RNNX_EACH (rank, kBlocks) send(rank, target, word, barrier(round_));
    } else if constexpr (kHalf) {
      RNNX_EACH (i, kPerWord) {
        reinterpret_cast<unsigned short*>(target)[2 * i + unit % 2] = to_half(tracks[i].h);
      }
    } else if (row < Rows) {
      *target = __float_as_uint(tracks[0].h);
    }
  }

  __device__ __forceinline__ void await() const {
    if constexpr (kBlocks > 1) {
      await_phase(barrier(round_), round_ / 2 % 2);
    } else {
      __syncthreads();
    }
  }

 private:
  __device__ __forceinline__ static unsigned* barrier(unsigned round) {
    return shared_memory() + round % 2 * (kClusterBarrierWords / 2);
  }

  unsigned round_ = ~0u;  // The first round is 0.
};

template <int Rows>
__device__ __forceinline__ void recur(const PersistentArguments& arguments) {
  const LayerArguments& a = arguments.layer;
  const Weights weights(arguments.packed);
  float bias[4];
  RNNX_EACH (i, 4) {
    bias[i] = own_unit() < kHidden ? a.bias[(blockIdx.y * 4 + i) * kHidden + own_unit()] : 0;
  }
  SharedState<Rows> state;
  state.open();
  for (int tile = blockIdx.x / kBlocks; tile >= 0; tile = arguments.next_tile[tile]) {
    Track tracks[kPerWord];
    RNNX_EACH (i, kPerWord) {
      const int row = own_lane() * kPerWord + i;
      tracks[i].start(a, tile * Rows + row, row < Rows && tile * Rows + row < a.count);
    }
    state.publish(tracks);
    state.await();
    for (int steps = a.rows[tile * Rows].length; steps; --steps) {
      float u[kPerWord][kGates];
      multiply<Rows>(weights, state.words(), u);
      RNNX_EACH (i, kPerWord) {
        if (tracks[i].left) advance(tracks[i].x, u[i], bias, tracks[i].h, tracks[i].c);
      }
      state.publish(tracks);
      // Global memory is touched while the state is on its way.
      RNNX_EACH (i, kPerWord) {
        if (tracks[i].left) tracks[i].finish_step(a);
      }
      state.await();  // The new state is complete.
    }
  }
  state.close();
}

RNNX_KERNEL(recur_tiles, PersistentArguments, kThreads) { recur<kTileRows>(a); }

#if !RNNX_HALF
// This does a quarter of the arithmetic per step, and is used if each row can have its own cluster.
RNNX_KERNEL(recur_rows, PersistentArguments, kThreads) { recur<1>(a); }
#endif
