/* rnnx's C interface, in C99. docs/embedding.md is its manual, and rnnx.hpp wraps it for C++.
 *
 *   rnnx_model* model = NULL;
 *   rnnx_session* session = NULL;
 *   int32_t ids[] = {4, 18, 9, 7, 2};
 *   int64_t offsets[] = {0, 3, 5};  // Two rows, of three steps and of two.
 *   float scores[2 * 19];
 *   rnnx_input input = {"ids", RNNX_INT32, ids, 5, offsets};
 *   rnnx_output output = {"scores", RNNX_FLOAT32, scores, 2 * 19, NULL};
 *
 *   if (rnnx_model_open("attbilstm.rnnx", NULL, &model) || rnnx_session_create(model, &session) ||
 *       rnnx_session_run(session, 2, &input, 1, &output, 1)) {
 *     puts(rnnx_last_error());
 *   }
 *   rnnx_session_free(session);
 *   rnnx_model_free(model);
 *
 * Threads: a model or a bundle never changes, and any number of threads may use it at once. A
 * session serves one thread at a time, may move between threads, and keeps its model alive. Each
 * thread has its own last error. A stream serves one call at a time, and refuses a second one. Free
 * a handle only when no call is using it.
 *
 * No function aborts, prints or throws. After a failure, a handle that was to be made is NULL,
 * outputs hold nothing of use, and the session can be used again.
 */
#ifndef RNNX_RNNX_H
#define RNNX_RNNX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define RNNX_API __attribute__((visibility("default")))
#else
#define RNNX_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rnnx_model rnnx_model;
typedef struct rnnx_session rnnx_session;
typedef struct rnnx_stream rnnx_stream;
typedef struct rnnx_bundle rnnx_bundle;

/* A later release may add statuses. All but RNNX_OK are failures. */
typedef int32_t rnnx_status;
enum {
  RNNX_OK = 0,
  RNNX_INVALID_ARGUMENT = 1, /* An option, a tensor or a row is invalid. */
  RNNX_INVALID_MODEL = 2,    /* A bundle, plan or description is missing, damaged or too new. */
  RNNX_UNAVAILABLE = 3,      /* This build, this machine or this bundle rules the engine out. */
  RNNX_OUT_OF_MEMORY = 4,
  RNNX_INTERNAL = 5,    /* The engine or a driver failed. */
  RNNX_CHECK_FAILED = 6 /* The engine does not give the bundle's reference outputs. */
};

/* A bool is one byte, 0 or 1. */
typedef int32_t rnnx_dtype;
enum { RNNX_FLOAT32 = 1, RNNX_INT32 = 2, RNNX_INT64 = 3, RNNX_BOOL = 4 };

/* A per-row tensor is [rows, *item]. A per-step one is [all steps, *item], row after row, with
 * rows + 1 offsets from 0: row i is steps offsets[i] to offsets[i + 1]. Both are dense and
 * row-major, whatever the order of the graph's axes. Lengths and masks are never given. */
typedef struct rnnx_input {
  const char* name;
  rnnx_dtype dtype; /* Integers may be of either width, whichever the model declares. */
  const void* values;
  int64_t size;           /* The elements that `values` has; more than are needed is fine. */
  const int64_t* offsets; /* Not read for a per-row input. */
} rnnx_input;

/* An output is written to the caller's memory, which must not overlap any other tensor. */
typedef struct rnnx_output {
  const char* name;
  rnnx_dtype dtype;
  void* values;
  int64_t size;     /* The elements that `values` has room for. */
  int64_t* offsets; /* NULL, or room for rows + 1: filled in for a per-step output. */
} rnnx_output;

/* Zero it, then set struct_size to sizeof(rnnx_options). A later release may add fields. */
typedef struct rnnx_options {
  size_t struct_size;
  /* "cpu", "cuda", "ort" or "trt". NULL or "auto" is "trt" where there is a plan, and otherwise the
   * first of "cpu" and "ort" that runs the bundle and passes its check. */
  const char* engine;
  const char* plan;    /* For "trt": the path of a file from `rnnx build`. */
  const char* cpu_isa; /* For "cpu" and "ort": such as "avx2". NULL takes the best. */
  int32_t threads;     /* The most threads that one run uses; 0 means 1. */
  int32_t device;      /* For "cuda" and "trt": the GPU's number. */
  /* For "trt": a file from `rnnx build --streams`, which streams need unless the model passes all
   * of its states itself. */
  const char* stream_plan;
} rnnx_options;

/* The library owns these two structs, and a later release may add fields at their ends. */
typedef struct rnnx_tensor_info {
  const char* name;
  rnnx_dtype dtype;
  /* NULL for a per-row tensor. Inputs that name the same axis have equal offsets. */
  const char* time_axis;
  size_t item_rank; /* An item is one step, or one row. */
  const int64_t* item_shape;
  int64_t item_size;  /* The product of item_shape. */
  int64_t vocabulary; /* For ids, how many there are; otherwise 0. */
} rnnx_tensor_info;

typedef struct rnnx_model_info {
  const char* name;        /* The name of the architecture. */
  const char* precision;   /* "fp32", "fp16" or "int8". */
  const char* engine;      /* The engine that was opened. */
  const char* target;      /* What it runs on, such as "avx2". */
  const char* passed_over; /* Why "auto" skipped earlier engines, or "". */
  size_t input_count;
  const rnnx_tensor_info* const* inputs;
  size_t output_count;
  const rnnx_tensor_info* const* outputs;
  size_t label_count; /* 0 where the bundle names no classes. */
  const char* const* labels;
  int64_t min_length, max_length; /* The limits on a row's length, in steps. */
  int64_t max_batch;              /* The most rows in one run of the graph; more are split. */
  const char* tokenizer;          /* The text of tokenizer.json, or NULL. */
  const char* cannot_stream;      /* Why this model or engine has no streams, or NULL. */
  int64_t frame;                  /* A chunk's length must be a multiple of this. */
  size_t state_count;
  /* What a stream carries. Those that are also among `inputs` are left out of a push. */
  const rnnx_tensor_info* const* states;
  size_t state_bytes; /* The size of a saved state, which is `states` end to end. */
} rnnx_model_info;

/* Returns the library's release, such as "0.1.0". */
RNNX_API const char* rnnx_version(void);

/* Returns the message of this thread's latest failure, valid until its next one. Never NULL. */
RNNX_API const char* rnnx_last_error(void);

/* Reads and checks a bundle, opens an engine, and checks the engine on the bundle's reference
 * outputs. options may be NULL. The folder is not read again. */
RNNX_API rnnx_status rnnx_model_open(const char* folder, const rnnx_options* options,
                                     rnnx_model** model);

/* Makes a "cpu" or "cuda" model from a description and weights in memory (see docs/native.md). It
 * copies what it needs, and runs no reference check. A NULL precision is "fp32". */
RNNX_API rnnx_status rnnx_model_create(const char* description, const char* precision,
                                       const rnnx_input* weights, size_t weight_count,
                                       const rnnx_options* options, rnnx_model** model);

/* Like rnnx_model_create, with an open bundle's description, precision and weights. The bundle's
 * limits, padding and reference check are left to the caller; most programs want rnnx_model_open.
 * The bundle may be freed afterwards. */
RNNX_API rnnx_status rnnx_model_create_from_bundle(const rnnx_bundle* bundle,
                                                   const rnnx_options* options, rnnx_model** model);

/* The result lasts as long as the model or any of its sessions. It is NULL for a NULL model. */
RNNX_API const rnnx_model_info* rnnx_model_get_info(const rnnx_model* model);

/* Like every _free function, this accepts NULL. */
RNNX_API void rnnx_model_free(rnnx_model* model);

/* A session is working memory. It grows to fit its batches, and then does not allocate. ONNX
 * Runtime, TensorRT and the CUDA driver may, inside their own calls. */
RNNX_API rnnx_status rnnx_session_create(const rnnx_model* model, rnnx_session** session);
RNNX_API void rnnx_session_free(rnnx_session* session);

/* For each named output, sets the dtype and size that a run on these inputs needs, and fills in
 * its offsets unless they are NULL. It reads no values. */
RNNX_API rnnx_status rnnx_session_output_sizes(rnnx_session* session, int64_t rows,
                                               const rnnx_input* inputs, size_t input_count,
                                               rnnx_output* outputs, size_t output_count);

/* Runs a batch. Tensors go by name, in any order. Unwanted outputs may be left out. */
RNNX_API rnnx_status rnnx_session_run(rnnx_session* session, int64_t rows, const rnnx_input* inputs,
                                      size_t input_count, const rnnx_output* outputs,
                                      size_t output_count);

/* For "cuda": queues a batch on a cudaStream_t or CUstream, and returns. The tensors' values are in
 * the GPU's memory, with ids as int32, and their offsets in the host's. If padded_length is not 0,
 * row i of a per-step tensor begins at step i * padded_length, the offsets give only the lengths,
 * and outputs are zero on the padding.
 *
 * A session has one batch under way: a further run on it begins with rnnx_session_wait. */
RNNX_API rnnx_status rnnx_session_enqueue(rnnx_session* session, int64_t rows,
                                          const rnnx_input* inputs, size_t input_count,
                                          const rnnx_output* outputs, size_t output_count,
                                          int64_t padded_length, void* stream);

/* Waits for the queued batch. Its values are checked on the GPU, so a bad row is reported here. */
RNNX_API rnnx_status rnnx_session_wait(rnnx_session* session);

/* A stream is the state of one sequence that arrives in chunks. It keeps its model alive, and any
 * session of that model can push to it. On "ort" and "trt", the model's first stream may open and
 * check a second graph. */
RNNX_API rnnx_status rnnx_stream_create(const rnnx_model* model, rnnx_stream** stream);
RNNX_API void rnnx_stream_free(rnnx_stream* stream);

/* Runs row i of a batch as the next chunk of streams[i]. It is rnnx_session_run without the state
 * inputs. A per-row output is the answer so far. After a failure, every stream is as it was.
 *
 * On "cpu" with one thread, a push that succeeds never allocates, locks or makes a system call,
 * whatever its size. The same is true of rnnx_stream_reset and rnnx_stream_save on any engine. */
RNNX_API rnnx_status rnnx_session_push(rnnx_session* session, int64_t rows,
                                       rnnx_stream* const* streams, const rnnx_input* inputs,
                                       size_t input_count, const rnnx_output* outputs,
                                       size_t output_count);

/* Does for a push what rnnx_session_output_sizes does for a run. */
RNNX_API rnnx_status rnnx_session_push_sizes(rnnx_session* session, int64_t rows,
                                             const rnnx_input* inputs, size_t input_count,
                                             rnnx_output* outputs, size_t output_count);

/* Takes the stream back to the start of a sequence. */
RNNX_API rnnx_status rnnx_stream_reset(rnnx_stream* stream);

/* These copy a stream's state out and in. size must be rnnx_model_info.state_bytes. A saved state
 * suits any stream of the same bundle, on any engine. */
RNNX_API rnnx_status rnnx_stream_save(const rnnx_stream* stream, void* state, size_t size);
RNNX_API rnnx_status rnnx_stream_restore(rnnx_stream* stream, const void* state, size_t size);

/* Reads and checks a bundle as rnnx_model_open does, for a program that runs it in another way. */
RNNX_API rnnx_status rnnx_bundle_open(const char* folder, rnnx_bundle** bundle);

/* Returns the verified bytes of a file such as "model.onnx", which last as long as the bundle. size
 * may be NULL. Returns NULL and a size of 0 if the bundle has no such file.
 *
 * In a bundle that "cpu" can run, a graph over 16 MiB is read and hashed again on first use. If it
 * was overwritten in place since rnnx_bundle_open, this returns NULL and sets the last error. */
RNNX_API const void* rnnx_bundle_file(const rnnx_bundle* bundle, const char* name, size_t* size);
RNNX_API void rnnx_bundle_free(rnnx_bundle* bundle);

#ifdef __cplusplus
}
#endif

#endif
