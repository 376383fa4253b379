// All that the kernels need beyond plain CUDA C++. The tests' emulator replaces this one file.
#pragma once

#if RNNX_BLOCKS > 1
#define RNNX_CLUSTER __cluster_dims__(RNNX_BLOCKS, 1, 1)
#else
#define RNNX_CLUSTER
#endif

#define RNNX_KERNEL(name, Arguments, threads) \
  extern "C" __global__ void RNNX_CLUSTER __launch_bounds__(threads, 1) name(const Arguments a)

extern __shared__ __align__(16) unsigned rnnx_shared[];

__device__ __forceinline__ unsigned* shared_memory() { return rnnx_shared; }

__device__ __forceinline__ float fast_exp(float x) { return __expf(x); }

__device__ __forceinline__ unsigned short to_half(float x) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

// A warp's 16x8 by 8x8 product of halves, added to floats. Lane 4i + j gives columns 2j and 2j + 1
// of rows i (`upper`) and i + 8 (`lower`) of the left factor, and those rows of the right factor's
// column i. It gets those columns of those rows of the sum.
__device__ __forceinline__ void mma(float (&sums)[4], unsigned upper, unsigned lower,
                                    unsigned right) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper), "r"(lower), "r"(right));
}

// The rest is for clusters, from sm_90 on. A `barrier` is an mbarrier in this block's shared
// memory. Each of its phases ends when one thread has announced some bytes and they have all been
// stored.

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ unsigned address_in_block(const void* pointer, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Other threads may use the barrier after the next `sync_cluster`.
__device__ __forceinline__ void init_barrier(unsigned* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Waits for every thread of the cluster. It publishes no memory but that of new barriers.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Announces the current phase's bytes. Some of them may have been stored already.
__device__ __forceinline__ void expect_bytes(unsigned* barrier, unsigned bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Stores a word in the block `rank`, and counts its bytes on that block's barrier.
__device__ __forceinline__ void send(int rank, unsigned* target, unsigned word, unsigned* barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address_in_block(target, rank)),
      "r"(word), "r"(address_in_block(barrier, rank))
      : "memory");
}

// Waits until the barrier has left the phase of this parity. The bytes lie in this block's own
// shared memory, so it acquires at the block's scope. The cluster's scope would also empty the L1
// cache.
__device__ __forceinline__ void await_phase(unsigned* barrier, unsigned parity) {
  for (unsigned ended = 0; !ended;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  }
}
