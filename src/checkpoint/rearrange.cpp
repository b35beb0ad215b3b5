#include "checkpoint/rearrange.h"

#include <algorithm>

#include "checkpoint/quantize.h"
#include "core/blocks.h"
#include "core/codes.h"
#include "core/float16.h"
#include "core/host.h"

namespace tercel {
namespace {

template <class Form>
std::vector<const Form*> all_as(std::span<const HostMatrix> parts) {
  std::vector<const Form*> forms;
  for (const HostMatrix& part : parts) forms.push_back(&std::get<Form>(part));
  return forms;
}

DenseMatrix select(const std::vector<const DenseMatrix*>& parts, std::span<const OutputSource> sources) {
  const int64_t inputs = parts[0]->inputs;
  const bool alike =
      std::ranges::all_of(parts, [&](const auto* part) { return part->dtype == parts[0]->dtype; });
  const DType dtype = alike ? parts[0]->dtype : DType::float32;
  const int64_t row_bytes = inputs * size_of(dtype);
  const auto values = allocate_shared<std::byte>(sources.size() * row_bytes);
  std::byte* to = values.get();
  for (const auto [part, output] : sources) {
    const DenseMatrix& from = *parts[part];
    if (alike) {
      std::copy_n(from.values.get() + output * row_bytes, row_bytes, to);
    } else {
      widen(from.values.get(), from.dtype, output * inputs, inputs, reinterpret_cast<float*>(to));
    }
    to += row_bytes;
  }
  return {std::ssize(sources), inputs, dtype, values};
}

QuantizedMatrix select(const std::vector<const QuantizedMatrix*>& parts,
                       std::span<const OutputSource> sources) {
  QuantizedMatrix result{std::ssize(sources), parts[0]->inputs, parts[0]->group_size};
  result.order = parts[0]->order;
  result.code_type = parts[0]->code_type;
  // The parts share their inputs, so the largest of any fixed scales suits them all.
  result.rounding =
      std::ranges::max(parts, {}, [](const QuantizedMatrix* part) { return part->rounding.fixed; })->rounding;
  // Each of the three arrays has a column for each output.
  const auto select_columns = [&]<class T>(int64_t rows, T* to, const auto& array_of) {
    std::vector<const T*> from(parts.size());
    for (int64_t row = 0; row < rows; ++row) {
      for (size_t p = 0; p < parts.size(); ++p) from[p] = array_of(*parts[p]) + row * parts[p]->outputs;
      for (const auto [part, output] : sources) *to++ = from[part][output];
    }
  };
  const auto codes = allocate_shared<uint32_t>(result.words() * result.outputs);
  result.codes = codes;
  result.scales.resize(result.groups() * result.outputs);
  select_columns(result.words(), codes.get(), [](const QuantizedMatrix& m) { return m.codes.get(); });
  select_columns(result.groups(), result.scales.data(),
                 [](const QuantizedMatrix& m) { return m.scales.data(); });
  if (!is_integer(result.code_type)) return result;
  result.zeros.resize(result.scales.size());
  select_columns(result.groups(), result.zeros.data(),
                 [](const QuantizedMatrix& m) { return m.zeros.data(); });
  return result;
}

BlockMatrix select(const std::vector<const BlockMatrix*>& parts, std::span<const OutputSource> sources) {
  const int64_t bytes = row_bytes(parts[0]->type, parts[0]->inputs);
  const auto blocks = allocate_shared<std::byte>(sources.size() * bytes);
  std::byte* to = blocks.get();
  for (const auto [part, output] : sources)
    to = std::copy_n(parts[part]->blocks.get() + output * bytes, bytes, to);
  return {std::ssize(sources), parts[0]->inputs, parts[0]->type, blocks};
}

}  // namespace

bool have_same_format(const HostMatrix& one, const HostMatrix& other) {
  if (one.index() != other.index() || quantization_of(one) != quantization_of(other)) return false;
  const auto* first = std::get_if<QuantizedMatrix>(&one);
  const auto* second = std::get_if<QuantizedMatrix>(&other);
  return !first || (first->group_size == second->group_size && first->order == second->order &&
                    first->rounding.scale == second->rounding.scale);
}

HostMatrix select_outputs(std::span<const HostMatrix> parts, std::span<const OutputSource> sources) {
  if (std::ranges::all_of(parts, [&](const HostMatrix& part) { return have_same_format(part, parts[0]); })) {
    return std::visit(
        [&]<class Form>(const Form&) -> HostMatrix { return select(all_as<Form>(parts), sources); },
        parts[0]);
  }
  std::vector<HostMatrix> dense(parts.begin(), parts.end());
  for (HostMatrix& part : dense) {
    if (const auto* quantized = std::get_if<QuantizedMatrix>(&part)) part = dequantize(*quantized);
    if (const auto* blocks = std::get_if<BlockMatrix>(&part)) part = dequantize(*blocks);
  }
  return select(all_as<DenseMatrix>(dense), sources);
}

std::vector<HostMatrix> stack_outputs(std::span<const HostMatrix> parts,
                                      std::span<const OutputSource> sources) {
  if (!std::ranges::is_sorted(sources, {}, &OutputSource::part)) return {select_outputs(parts, sources)};
  std::vector<HostMatrix> stack;
  for (int32_t first = 0, end = 1; first < std::ssize(parts); first = end++) {
    while (end < std::ssize(parts) && have_same_format(parts[end], parts[first])) ++end;
    std::vector<OutputSource> own;
    for (const auto [part, output] : sources) {
      if (part >= first && part < end) own.push_back({part - first, output});
    }
    stack.push_back(select_outputs(parts.subspan(first, end - first), own));
  }
  return stack;
}

DenseMatrix transpose(const DenseMatrix& matrix) {
  const auto values = allocate_shared<std::byte>(stored_bytes(matrix));
  with_type(matrix.dtype, [&]<class T>(T) {
    transpose(reinterpret_cast<const T*>(matrix.values.get()), matrix.outputs, matrix.inputs,
              reinterpret_cast<T*>(values.get()));
  });
  return {matrix.inputs, matrix.outputs, matrix.dtype, values};
}

int64_t stored_bytes(const HostMatrix& matrix) {
  if (const auto* dense = std::get_if<DenseMatrix>(&matrix))
    return dense->outputs * dense->inputs * size_of(dense->dtype);
  if (const auto* blocks = std::get_if<BlockMatrix>(&matrix))
    return blocks->outputs * row_bytes(blocks->type, blocks->inputs);
  const auto& quantized = std::get<QuantizedMatrix>(matrix);
  return quantized.outputs * (quantized.words() * 4 + quantized.groups() * 2);
}

std::string_view quantization_of(const HostMatrix& matrix) {
  if (const auto* blocks = std::get_if<BlockMatrix>(&matrix)) return name_of(blocks->type);
  const auto* quantized = std::get_if<QuantizedMatrix>(&matrix);
  return quantized ? name_of(quantized->code_type) : "";
}

}  // namespace tercel
