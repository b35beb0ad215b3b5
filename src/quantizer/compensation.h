// GPTQ (Frantar et al., 2022): round a layer's inputs one at a time, and let those still to come make up for
// the error, as far as the layer's usual inputs are correlated.
//
// The loss is |E L|^2, where E is the error of the weights and L L^T is the second moment of the inputs. L is
// lower triangular, so column k of E L depends only on the errors from k on. Going from the last input to the
// first, each is rounded to bring its column nearest to zero. That needs no inverse.
#pragma once

#include <vector>

#include "tercel/backend.h"

namespace tercel {

/// Large float32 products, by a back end on the host.
class HostProducts {
 public:
  explicit HostProducts(Backend& backend) : backend_(backend), stream_(backend.create_stream()) {}

  Backend& backend() const { return backend_; }

  void run(const Linear& op);
  /// sums += x y^T, where y is contiguous, with a row for each column of the sums.
  void add(const Matrix& sums, const Matrix& x, const float* y);

 private:
  Backend& backend_;
  std::unique_ptr<Stream> stream_;
  Buffer workspace_;
};

/// Quantizes the layers that read one input.
class Compensator {
 public:
  Compensator(HostProducts& products, int64_t inputs);

  /// Takes contiguous float32 rows of the input.
  void observe(const Matrix& rows);

  /// Changes the codes of `rounded`, which came from `weights`. Its scales and zeros stay, and so its groups
  /// keep their plain order, although the largest inputs are rounded first. Nothing can be observed after
  /// this.
  void improve(const DenseMatrix& weights, Int4Matrix& rounded);

 private:
  float* row(int64_t index) { return moments_.data() + index * inputs_; }
  Matrix part(int64_t first_row, int64_t first_column, int64_t columns);
  void sort_and_damp();
  void factor();

  HostProducts& products_;
  int64_t inputs_;
  std::vector<float> moments_;  ///< the lower triangle; in the end, L
  std::vector<int32_t> order_;  ///< of the inputs, from the smallest; empty until L is made
};

}  // namespace tercel
