#pragma once

#include <functional>
#include <map>

#include "models/transformer.h"
#include "quantizer/expert_inputs.h"

namespace tercel {

/// A text on its way through a model, one layer at a time, on the CPU.
class Calibration {
 public:
  /// Each window is a sequence of its own. `heartbeat` is called now and then, and may throw.
  Calibration(const Checkpoint& checkpoint, const ModelSpec& model,
              const std::vector<std::vector<int32_t>>& windows, int threads, std::function<void()> heartbeat);

  struct LayerInputs {
    std::vector<Compensator> projections;  ///< as `LayerSpec::projections`
    std::optional<ExpertInputs> experts;
  };

  /// What a layer's inputs are, with its weights as they were.
  LayerInputs observe(int64_t layer);
  /// Takes the text through a layer with its new weights, so that later layers make up for their errors too.
  void advance(int64_t layer, const std::map<std::string, Int4Matrix>& matrices);
  /// After the last layer.
  Compensator observe_head();

 private:
  struct Window {
    Matrix residual() { return {values.data(), DType::float32, tokens, width(), width()}; }
    int64_t width() const { return std::ssize(values) / tokens; }

    int32_t tokens;
    std::vector<float> values;
  };

  Context context() const { return {stream_.get(), workspace_.bytes()}; }
  void run_layer(int64_t layer, const LayerWeights& weights, Window& window,
                 std::function<void(const Linear&)> observe = {});
  Window normed(const Matrix& input, const Norm& norm) const;

  const Checkpoint& checkpoint_;
  const ModelSpec& model_;
  std::function<void()> heartbeat_;
  int32_t longest_;
  std::shared_ptr<Backend> backend_;
  std::unique_ptr<Stream> stream_;
  Buffer workspace_;
  HostProducts products_;
  Transformer transformer_;
  std::vector<int32_t> positions_;
  std::vector<Window> windows_;
};

}  // namespace tercel
