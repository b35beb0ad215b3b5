// Causal attention on any device, with no model and no engine:  attention [auto|cpu|cuda]
#include <tercel/backend.h>

#include <bit>
#include <cstdint>
#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  constexpr int kTokens = 4;
  constexpr int kHeadSize = 64;
  const auto backend = tercel::open_backend(argc > 1 ? argv[1] : "auto");
  const auto stream = backend->create_stream();
  const tercel::Buffer workspace = backend->allocate(backend->workspace_bytes({}));

  // Queries of zero weigh all the keys alike, so each output is the mean of the values so far: 1, 2, 3, 4.
  std::vector<uint16_t> host;
  for (const uint16_t bfloat16 : {0x3f80, 0x4040, 0x40a0, 0x40e0})
    host.insert(host.end(), kHeadSize, bfloat16);  // 1, 3, 5, 7
  const size_t bytes = host.size() * sizeof(uint16_t);
  const tercel::Buffer zeros = backend->allocate(bytes);
  const tercel::Buffer values = backend->allocate(bytes);
  const tercel::Buffer output = backend->allocate(bytes);
  stream->copy(values.data(), host.data(), bytes);

  const auto heads = [](const tercel::Buffer& buffer) {
    return tercel::Heads{.data = buffer.data(), .dtype = tercel::DType::bfloat16, .token = kHeadSize};
  };
  backend->attention({stream.get(), workspace.bytes()},
                     {.batch = 1,
                      .shape = {.query_heads = 1, .kv_heads = 1, .head_size = kHeadSize},
                      .queries = heads(zeros),
                      .keys = heads(zeros),
                      .values = heads(values),
                      .output = heads(output),
                      .query_extents = {.max_length = kTokens},
                      .key_extents = {.max_length = kTokens},
                      .window = {.right = 0},
                      .scale = 0.125});
  stream->copy(host.data(), output.data(), bytes);
  stream->synchronize();

  for (size_t i = 0; i < host.size(); i += kHeadSize)
    std::cout << std::bit_cast<float>(uint32_t{host[i]} << 16) << ' ';
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
