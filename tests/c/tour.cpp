// Goes through what programs do with ONNX Runtime's C++ wrapper, for AddressSanitizer to watch. It prints what it finds.
// The arguments are the digit model, a classifier with string labels and maps, and perhaps a CUDA card's number.
#include <onnxruntime_cxx_api.h>

#include <fstream>
#include <future>
#include <iostream>
#include <iterator>

static const char *const INPUT = "image", *const OUTPUT = "digit";

static void print(const Ort::Value &digits) {
  for (size_t i = 0; i < digits.GetTensorTypeAndShapeInfo().GetElementCount(); i++) {
    std::cout << "digit " << digits.GetTensorData<int64_t>()[i] << "\n";
  }
}

static void describe(Ort::Session &session) {
  Ort::AllocatorWithDefaultOptions allocator;
  for (size_t i = 0; i < session.GetOutputCount(); i++) {
    Ort::TypeInfo type = session.GetOutputTypeInfo(i);
    std::cout << session.GetOutputNameAllocated(i, allocator).get() << " " << type.GetONNXType() << "\n";
    if (type.GetONNXType() == ONNX_TYPE_SEQUENCE) {
      std::cout << type.GetSequenceTypeInfo().GetSequenceElementType().GetMapTypeInfo().GetMapKeyType() << "\n";
    }
  }
  Ort::ModelMetadata metadata = session.GetModelMetadata();
  std::cout << metadata.GetGraphNameAllocated(allocator).get() << "\n";
  for (auto &key : metadata.GetCustomMetadataMapKeysAllocated(allocator)) {
    std::cout << metadata.LookupCustomMetadataMapAllocated(key.get(), allocator).get() << "\n";
  }
}

static void run_async(Ort::Session &session, const Ort::Value &image) {
  std::promise<bool> done;
  Ort::Value result{nullptr};
  Ort::RunOptions options;
  auto callback = [](void *done, OrtValue **, size_t, OrtStatusPtr status) {
    static_cast<std::promise<bool> *>(done)->set_value(Ort::Status(status).IsOK());
  };
  session.RunAsync(options, &INPUT, &image, 1, &OUTPUT, &result, 1, callback, &done);
  if (done.get_future().get()) print(result);
}

static void digits(Ort::Env &env, const Ort::SessionOptions &options, const char *path) {
  Ort::Session session{nullptr};
  {
    std::ifstream file(path, std::ios::binary);
    std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
    session = Ort::Session(env, bytes.data(), bytes.size(), options);
  }
  describe(session);
  Ort::MemoryInfo host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  Ort::Allocator allocator(session, host);
  const int64_t shape[] = {2, 8, 8};
  Ort::Value image = Ort::Value::CreateTensor<float>(allocator, shape, 3);
  for (int i = 0; i < 128; i++) image.GetTensorMutableData<float>()[i] = (i < 64 ? i % 8 == 4 : i % 8 % 3 == 2) ? 16 : 0;
  print(session.Run(Ort::RunOptions{nullptr}, &INPUT, &image, 1, &OUTPUT, 1)[0]);
  run_async(session, image);

  Ort::IoBinding binding(session);
  binding.BindInput(INPUT, image);
  binding.BindOutput(OUTPUT, host);
  for (int i = 0; i < 2; i++) session.Run(Ort::RunOptions{}, binding);
  std::cout << binding.GetOutputNames()[0] << "\n";
  print(binding.GetOutputValues()[0]);
  try {
    session.Run(Ort::RunOptions{}.SetTerminate(), binding);
  } catch (const Ort::Exception &error) {
    std::cout << "stopped with " << error.GetOrtErrorCode() << "\n";
  }
}

static void labels(Ort::Env &env, const Ort::SessionOptions &options, const char *path) {
  Ort::Session session(env, path, options);
  describe(session);
  Ort::AllocatorWithDefaultOptions allocator;
  float rows[] = {1, -2, 3, 4};
  const int64_t shape[] = {2, 2};
  const char *input = "x", *outputs[] = {"label", "maps"};
  Ort::Value x = Ort::Value::CreateTensor(allocator.GetInfo(), rows, 4, shape, 2);
  std::vector<Ort::Value> results = session.Run(Ort::RunOptions{}, &input, &x, 1, outputs, 2);
  for (int row = 0; row < 2; row++) {
    Ort::Value map = results[1].GetValue(row, allocator);
    std::cout << results[0].GetStringTensorElement(row) << " " << map.GetValue(0, allocator).GetStringTensorElement(1)
              << " " << map.GetValue(1, allocator).GetTensorData<float>()[1] << "\n";
  }
}

int main(int argc, char **argv) {
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "tour");
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(2).SetGraphOptimizationLevel(ORT_ENABLE_ALL).DisableCpuMemArena();
  std::cerr << Ort::GetBuildInfoString() << "\n" << Ort::GetAvailableProviders()[0] << "\n";
  if (argc > 3) {
    OrtCUDAProviderOptions card;
    card.device_id = std::stoi(argv[3]);
    options.AppendExecutionProvider_CUDA(card);
  }
  digits(env, options.Clone(), argv[1]);
  labels(env, options, argv[2]);
}
