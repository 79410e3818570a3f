// Classifies a handwritten digit through ONNX Runtime's C API, and then shows what wrong arguments get. The same source
// builds against Tenstow and against ONNX Runtime; docs/c-api.md has the commands.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi *ort;

// The image of examples/digits/seven.npy.
static float pixels[8][8] = {
    {0, 0, 5, 16, 12, 2, 0, 0},   {0, 0, 4, 11, 16, 10, 0, 0}, {0, 0, 0, 0, 14, 11, 0, 0}, {0, 0, 2, 4, 14, 14, 2, 0},
    {0, 0, 13, 16, 16, 10, 4, 0}, {0, 0, 3, 10, 14, 0, 0, 0},  {0, 0, 0, 15, 5, 0, 0, 0},  {0, 0, 6, 11, 0, 0, 0, 0},
};
static const int64_t shape[] = {1, 8, 8};
static const ONNXTensorElementDataType FLOAT = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;

// Every call returns null, or a status that the caller releases.
static void check(OrtStatus *status) {
  if (status) {
    fprintf(stderr, "error: %s\n", ort->GetErrorMessage(status));
    ort->ReleaseStatus(status);
    exit(1);
  }
}

static void refused(const char *what, OrtStatus *status) {
  if (!status) {
    fprintf(stderr, "error: %s was accepted\n", what);
    exit(1);
  }
  printf("%s: status %d, %s\n", what, ort->GetErrorCode(status), ort->GetErrorMessage(status));
  ort->ReleaseStatus(status);
}

static OrtStatus *run(OrtSession *session, const char *input, const OrtValue *value, const char *output, OrtValue **result) {
  *result = NULL;
  return ort->Run(session, NULL, &input, &value, 1, &output, 1, result);
}

static void classify(OrtSession *session, const OrtValue *image) {
  const char *input = "image", *outputs[] = {"digit", "probabilities"};
  OrtValue *results[] = {NULL, NULL};
  check(ort->Run(session, NULL, &input, &image, 1, outputs, 2, results));

  void *digit, *probabilities;
  check(ort->GetTensorMutableData(results[0], &digit));
  check(ort->GetTensorMutableData(results[1], &probabilities));
  int found = (int)*(int64_t *)digit;
  printf("digit %d, with probability %.4f\n", found, ((float *)probabilities)[found]);
  ort->ReleaseValue(results[0]);
  ort->ReleaseValue(results[1]);
}

static void make_mistakes(const OrtEnv *env, OrtSession *session, const OrtMemoryInfo *host, const OrtValue *image) {
  OrtSession *other;
  refused("a missing file", ort->CreateSession(env, "missing.onnx", NULL, &other));
  refused("bytes that are no model", ort->CreateSessionFromArray(env, "no model", 8, NULL, &other));

  OrtTypeInfo *type;
  refused("an index past the inputs", ort->SessionGetInputTypeInfo(session, 1, &type));

  OrtValue *value, *result;
  const int64_t negative[] = {1, -8, 8}, flat[] = {64};
  refused("too little data", ort->CreateTensorWithDataAsOrtValue(host, pixels, 8, shape, 3, FLOAT, &value));
  refused("a negative size", ort->CreateTensorWithDataAsOrtValue(host, pixels, sizeof pixels, negative, 3, FLOAT, &value));

  refused("an unknown input", run(session, "picture", image, "digit", &result));
  refused("an unknown output", run(session, "image", image, "letter", &result));
  refused("a null input", run(session, "image", NULL, "digit", &result));

  check(ort->CreateTensorWithDataAsOrtValue(host, pixels, sizeof pixels, flat, 1, FLOAT, &value));
  refused("a wrong shape", run(session, "image", value, "digit", &result));
  ort->ReleaseValue(value);

  const ONNXTensorElementDataType integer = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
  check(ort->CreateTensorWithDataAsOrtValue(host, pixels, sizeof pixels, shape, 3, integer, &value));
  refused("a wrong type", run(session, "image", value, "digit", &result));
  ort->ReleaseValue(value);
}

int main(int argc, char **argv) {
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (!ort) return 1;

  OrtEnv *env;
  OrtSessionOptions *options;
  OrtSession *session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "digit", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->AddSessionConfigEntry(options, "tenstow.memory_limit", "1MiB"));
  check(ort->CreateSession(env, argc > 1 ? argv[1] : "examples/digits/model.onnx", options, &session));

  // The tensor lies in the program's own memory.
  OrtMemoryInfo *host;
  OrtValue *image;
  check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &host));
  check(ort->CreateTensorWithDataAsOrtValue(host, pixels, sizeof pixels, shape, 3, FLOAT, &image));

  classify(session, image);
  make_mistakes(env, session, host, image);

  ort->ReleaseValue(image);
  ort->ReleaseMemoryInfo(host);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
