// Continues some token ids:  generate CHECKPOINT_FOLDER 6403 1980 253 655
#include <tercel/engine.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: generate CHECKPOINT_FOLDER TOKEN_ID...\n";
    return 2;
  }
  tercel::Engine engine(argv[1]);

  tercel::Request request{.sampling = {.temperature = 0}, .max_tokens = 32};
  for (int i = 2; i < argc; ++i) request.prompt.push_back(std::stoi(argv[i]));
  const tercel::Output output = engine.generate(request);

  for (const int token : output.token_ids) std::cout << token << ' ';
  std::cout << '\n' << output.text << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
