#include "models/spec.h"

#include <nlohmann/json.hpp>

#include "models/encoder_model.h"
#include "support/device.h"
#include "support/files.h"

namespace tercel::testing {
namespace {

template <class T>
std::vector<T> read_npy(const std::filesystem::path& path) {
  const std::string file = read_file(path);
  return values_in<T>(std::string_view(file).substr(10 + values_in<uint16_t>(file.substr(8, 2))[0]));
}

ModelSpec published(const std::string& name) {
  return ModelSpec::read(Settings::read(golden("configs/" + name + "/config.json")));
}

TEST(RotaryTest, ScaledTablesAndRotationsMatchThePublishedOnes) {
  TERCEL_NEEDS_GOLDEN("rope");
  for (const std::string kind : {"llama3", "yarn"}) {
    const auto folder = golden("rope/" + kind);
    auto config = nlohmann::json::parse(read_file(folder / "manifest.json"))["args"];
    const int32_t head = config["head_size"];
    const int32_t size = config["rope_parameters"]["rope_dim"];
    config["rope_parameters"].erase("rope_dim");  // the manifest's own key
    const Floats table =
        RotaryFrequencies::read(Settings::parse(config.dump(), "config.json"), size, 128).table(128);
    EXPECT_TRUE(are_close(table, read_npy<float>(folder / "cos_sin_cache.npy"), 1e-5)) << kind;

    Device device({"reference", DType::float32});
    const auto positions = read_npy<int64_t>(folder / "positions.npy");
    const Floats keys = read_npy<float>(folder / "k_in.npy");
    const auto heads = [&](const Floats& values) {
      return Heads{device.put(values), DType::float32, 0, head};
    };
    const RotaryAppend op{.tokens = 5,
                          .shape = {1, 1, head},
                          .keys = heads(keys),
                          .values = heads(keys),
                          .rotary = rotary_over(device.put(table), size, false),
                          .key_cache = heads(Floats(keys.size())),
                          .value_cache = heads(keys),
                          .positions = device.put(Ints(positions.begin(), positions.end()))};
    device->rotary_append(device.context(), op);
    EXPECT_TRUE(are_close(device.fetch(op.key_cache.data, DType::float32),
                          read_npy<float>(folder / "k_out.npy"), 1e-5))
        << kind;
  }
}

TEST(ModelSpecTest, ReadsPublishedConfigs) {
  TERCEL_NEEDS_GOLDEN("configs");
  EXPECT_EQ(published("qwen2-7b").layers.back().attention.window.left,
            kUnbounded);  // it names a window that is off
  EXPECT_TRUE(published("qwen2.5-0.5b").is_tied);
  EXPECT_EQ(published("qwen3-0.6b").layers[0].attention.query_width(), 2048);  // twice its width
  EXPECT_EQ(published("mistral-7b-v0.1").layers[0].attention.window.left, 4095);
  EXPECT_EQ(published("llama3.1-8b").positions, 131072);
  EXPECT_EQ(published("llama-13b-gptq-int4-sidecar").layers[0].attention.heads.kv_heads, 40);
  EXPECT_EQ(published("distilgpt2-no-model-type").family, "gpt2");
  EXPECT_THAT([] { published("kimi-k2.5-compressed-tensors"); },
              refuses<CheckpointError>("is not supported"));
}

TEST(ModelSpecTest, ReadsPublishedEncoders) {
  TERCEL_NEEDS_GOLDEN("configs");
  const auto read = [](const std::string& name) {
    const auto folder = golden("configs/" + name);
    return EncoderSpec::read(folder, Settings::read(folder / "config.json"));
  };
  const EncoderSpec mini = read("all-minilm-l6-v2");
  EXPECT_EQ(mini.embedding.pooling, std::vector{Pooling::mean});
  EXPECT_EQ(mini.embedding.stages.at(0).kind, Readout::Stage::Kind::unit_length);
  EXPECT_EQ(read("bge-large-en").head(), OutputHead::none);  // although it names a label
  EXPECT_EQ(read("bert-base-cased-classifier").head(), OutputHead::sequence_labels);
  EXPECT_EQ(read("gpt2").head(), OutputHead::next_token);
  EXPECT_THAT([&] { read("qwen2-7b"); }, refuses<CheckpointError>("only generates text"));
}

}  // namespace
}  // namespace tercel::testing
