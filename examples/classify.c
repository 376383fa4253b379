/* classify BUNDLE ID...: prints a classifier's label for one row of token ids. */
#include <rnnx/rnnx.h>
#include <stdio.h>
#include <stdlib.h>

static int complain(const char* message) {
  fprintf(stderr, "%s\n", message);
  return EXIT_FAILURE;
}

static int classify(rnnx_session* session, const rnnx_model_info* info, const int64_t* ids,
                    int64_t length) {
  const int64_t offsets[] = {0, length};
  const rnnx_input input = {info->inputs[0]->name, RNNX_INT64, ids, length, offsets};
  rnnx_output output = {.name = info->outputs[0]->name};
  if (rnnx_session_output_sizes(session, 1, &input, 1, &output, 1)) {
    return complain(rnnx_last_error());
  }
  if (info->outputs[0]->time_axis || output.dtype != RNNX_FLOAT32 ||
      (size_t)output.size != info->label_count) {
    return complain("give the bundle of a classifier that has labels");
  }

  float* scores = output.values = malloc((size_t)output.size * sizeof(float));
  const rnnx_status status = rnnx_session_run(session, 1, &input, 1, &output, 1);
  if (status == RNNX_OK) {
    int64_t best = 0;
    for (int64_t i = 1; i < output.size; ++i) {
      if (scores[i] > scores[best]) best = i;
    }
    printf("%s\t%.4f\n", info->labels[best], scores[best]);
  }
  free(scores);
  return status == RNNX_OK ? EXIT_SUCCESS : complain(rnnx_last_error());
}

int main(int count, char** arguments) {
  if (count < 3) return complain("usage: classify BUNDLE ID...");
  const int length = count - 2;
  int64_t ids[length];
  for (int i = 0; i < length; ++i) {
    char* end;
    ids[i] = strtoll(arguments[i + 2], &end, 10);
    if (*end || end == arguments[i + 2]) return complain("token ids are whole numbers");
  }

  rnnx_model* model = NULL;
  rnnx_session* session = NULL;
  const int code =
      rnnx_model_open(arguments[1], NULL, &model) || rnnx_session_create(model, &session)
          ? complain(rnnx_last_error())
          : classify(session, rnnx_model_get_info(model), ids, length);
  rnnx_session_free(session);
  rnnx_model_free(model);
  return code;
}
