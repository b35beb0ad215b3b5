#include "backends/reference/backend.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "backends/host_backend.h"
#include "backends/reference/sample.h"
#include "core/float16.h"

namespace tercel::reference {
namespace {

using Vector = std::vector<double>;

Vector read(const void* data, DType dtype, int64_t first, int64_t count) {
  std::vector<float> values(count);
  widen(data, dtype, first, count, values.data());
  return {values.begin(), values.end()};
}

void write(const Vector& vector, void* data, DType dtype, int64_t first) {
  const std::vector<float> values(vector.begin(), vector.end());
  narrow(values.data(), data, dtype, first, std::ssize(values));
}

Vector read_row(const Matrix& m, int64_t row) { return read(m.data, m.dtype, row * m.stride, m.columns); }
void write_row(const Vector& vector, const Matrix& m, int64_t row) {
  write(vector, m.data, m.dtype, row * m.stride);
}

int64_t offset(const Heads& heads, int64_t outer, int64_t token, int64_t head) {
  return outer * heads.outer + token * heads.token + head * heads.head;
}

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add(Vector& sum, const Vector& term, double factor = 1) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

Vector normed(Vector x, const Norm& norm) {
  if (norm.kind == Norm::Kind::none) return x;
  const auto count = static_cast<double>(x.size());
  if (norm.kind == Norm::Kind::layer) {
    const double mean = std::accumulate(x.begin(), x.end(), 0.0) / count;
    for (double& value : x) value -= mean;
  }
  const double deviation = std::sqrt(dot(x, x) / count + norm.epsilon);
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] = x[i] / deviation * norm.weight[i] + (norm.bias ? norm.bias[i] : 0);
  }
  return x;
}

double activated(double x, Activation activation) {
  switch (activation) {
    case Activation::silu: return x / (1 + std::exp(-x));
    case Activation::gelu: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::relu: return std::max(x, 0.0);
    case Activation::none: break;
  }
  return x;
}

Vector rotated(const Vector& x, const RotaryAppend& op, int64_t row) {
  Vector y = x;
  const int64_t pairs = op.rotary.size / 2;
  for (int64_t i = 0; i < pairs; ++i) {
    const float* angles = op.rotary.table + int64_t{op.positions[row]} * op.rotary.size;
    const int64_t a = op.rotary.interleaved ? 2 * i : i;
    const int64_t b = op.rotary.interleaved ? a + 1 : a + pairs;
    y[a] = x[a] * angles[i] - x[b] * angles[pairs + i];
    y[b] = x[b] * angles[i] + x[a] * angles[pairs + i];
  }
  return y;
}

int64_t start_of(const Extents& extents, int64_t b) { return extents.starts ? extents.starts[b] : 0; }
int64_t length_of(const Extents& extents, int64_t b) {
  return extents.lengths ? extents.lengths[b] : extents.max_length;
}

Vector attend(const Attention& op, int64_t b, int64_t query, int64_t head) {
  const int64_t size = op.shape.head_size;
  const int64_t kv_head = head / (op.shape.query_heads / op.shape.kv_heads);
  const auto read_cached = [&](const Heads& heads, int64_t key) {
    const int64_t token = start_of(op.key_extents, b) + key;
    const Pages& pages = op.pages;
    const int64_t outer = pages.table ? pages.table[b * pages.stride + token / pages.size] : b;
    const int64_t place = pages.table ? token % pages.size : token;
    return read(heads.data, heads.dtype, offset(heads, outer, place, kv_head), size);
  };
  const int64_t token = start_of(op.query_extents, b) + query;
  const Vector q = read(op.queries.data, op.queries.dtype, offset(op.queries, b, token, head), size);
  const int64_t keys = length_of(op.key_extents, b);
  const int64_t position = keys - length_of(op.query_extents, b) + query;

  Vector scores;
  std::vector<Vector> values;
  for (int64_t key = 0; key < keys; ++key) {
    if (key < position - op.window.left || key > position + op.window.right) continue;
    scores.push_back(op.scale * dot(q, read_cached(op.keys, key)));
    values.push_back(read_cached(op.values, key));
  }
  Vector result(size);
  if (scores.empty()) return result;
  const double largest = std::ranges::max(scores);
  for (double& score : scores) score = std::exp(score - largest);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (size_t i = 0; i < scores.size(); ++i) add(result, values[i], scores[i] / total);
  return result;
}

struct PlainWeight final : Weight {
  using Weight::Weight;
  std::vector<Vector> rows;
};

const Vector& row_of(const Weight* weight, int64_t row) {
  return dynamic_cast<const PlainWeight&>(*weight).rows.at(row);
}

class ReferenceBackend final : public HostBackend {
  DeviceInfo info() const override { return {.backend = "reference", .description = "plain fp64 loops"}; }
  size_t workspace_bytes(const WorkspaceLimits&) const override { return 0; }

  std::unique_ptr<Weight> pack_matrix(const DenseMatrix& matrix, DType) override {
    auto weight = std::make_unique<PlainWeight>(matrix.outputs, matrix.inputs);
    for (int64_t n = 0; n < matrix.outputs; ++n) {
      weight->rows.push_back(read(matrix.values.get(), matrix.dtype, n * matrix.inputs, matrix.inputs));
    }
    return weight;
  }

  std::unique_ptr<Weight> pack_matrix(const Int4Matrix& matrix, DType) override {
    auto weight = std::make_unique<PlainWeight>(matrix.outputs, matrix.inputs);
    weight->rows.assign(matrix.outputs, Vector(matrix.inputs));
    for (int64_t n = 0; n < matrix.outputs; ++n) {
      for (int64_t k = 0; k < matrix.inputs; ++k) {
        const double code = matrix.codes.get()[k / 8 * matrix.outputs + n] >> (k % 8 * 4) & 15;
        const int64_t group = k / matrix.group_size * matrix.outputs + n;
        weight->rows[n][k] = (code - matrix.zeros[group]) * matrix.scales[group];
      }
    }
    return weight;
  }

  void run(const Context&, const Embed& op) override {
    for (int64_t i = 0; i < op.output.rows; ++i) {
      const int32_t token = op.tokens[i] < 0 ? op.sampled[-op.tokens[i] - 1].token : op.tokens[i];
      Vector row = row_of(op.table, std::max(token, 0));
      if (op.position_table) add(row, row_of(op.position_table, op.positions[i]));
      write_row(row, op.output, i);
    }
  }

  void run(const Context&, const Normalize& op) override {
    for (int64_t i = 0; i < op.output.rows; ++i) {
      write_row(normed(read_row(op.input, op.rows ? op.rows[i] : i), op.norm), op.output, i);
    }
  }

  void run(const Context&, const Linear& op) override {
    for (int64_t i = 0; i < op.output.rows; ++i) {
      const Vector x = normed(read_row(op.input, op.rows ? op.rows[i] : i), op.norm);
      const auto product = [&](int64_t n) {
        return dot(x, row_of(op.weight, n)) + (op.bias ? op.bias[n] : 0);
      };
      Vector y = op.accumulate ? read_row(op.output, i) : Vector(op.output.columns);
      for (int64_t j = 0; j < op.output.columns; ++j) {
        y[j] += op.gated ? activated(product(2 * j), op.activation) * product(2 * j + 1)
                         : activated(product(j), op.activation);
      }
      write_row(y, op.output, i);
    }
  }

  void run(const Context&, const RotaryAppend& op) override {
    const int64_t size = op.shape.head_size;
    for (int64_t i = 0; i < op.qkv.rows; ++i) {
      const auto place = [&](int64_t head) { return i * op.qkv.stride + head * size; };
      const auto head_at = [&](int64_t head) { return read(op.qkv.data, op.qkv.dtype, place(head), size); };
      const auto store = [&](const Vector& x, const Heads& cache, int64_t head) {
        const int64_t slot = op.slots[i];
        write(x, cache.data, cache.dtype, offset(cache, slot / op.page_size, slot % op.page_size, head));
      };
      for (int64_t h = 0; h < op.shape.query_heads; ++h) {
        write(rotated(normed(head_at(h), op.query_norm), op, i), op.qkv.data, op.qkv.dtype, place(h));
      }
      for (int64_t h = 0; h < op.shape.kv_heads && op.slots[i] >= 0; ++h) {
        store(rotated(normed(head_at(op.shape.query_heads + h), op.key_norm), op, i), op.keys, h);
        store(head_at(op.shape.query_heads + op.shape.kv_heads + h), op.values, h);
      }
    }
  }

  void run(const Context&, const Attention& op) override {
    for (int64_t b = 0; b < op.batch; ++b) {
      for (int64_t query = 0; query < length_of(op.query_extents, b); ++query) {
        for (int64_t head = 0; head < op.shape.query_heads; ++head) {
          const int64_t place = offset(op.output, b, start_of(op.query_extents, b) + query, head);
          write(attend(op, b, query, head), op.output.data, op.output.dtype, place);
        }
      }
    }
  }

  void run(const Context&, const Sample& op) override {
    for (int64_t i = 0; i < op.logits.rows; ++i) {
      const float* logits = static_cast<const float*>(op.logits.data) + i * op.logits.stride;
      const SampleRow& row = op.rows[i];
      if (row.result) *row.result = sample_row(std::span(logits, op.logits.columns), row);
    }
  }
};

}  // namespace

std::shared_ptr<Backend> create_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace tercel::reference
