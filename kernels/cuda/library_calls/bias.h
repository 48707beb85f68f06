#pragma once

#include "kernels/cuda/library_calls/library_call.h"

namespace troupe::kernels::cuda {

/// The steps around cuDNN that make an attention's mask its bias. cuDNN can overflow on a row that is hidden
/// whole, whether by minus infinity or by a type's lowest number. So it sees one finite floor for all such
/// values, and what it makes of those rows is put right.
class AttentionBias {
 public:
  AttentionBias(LibraryCall& library_call, const Call& call);

  /// What its own steps use of the library's workspace.
  static Bytes workspace_bytes(const Call& call);

  /// Of the bias, as it is first written.
  static Bytes bytes_per_query(const Call& call);

  /// float32 [batch or 1, heads or 1, queries, keys], with aligned rows.
  Piece bias();

  /// Corrects the output of the forward pass.
  void finish_forward();

  /// What the gradient is to be given in place of the forward pass's statistics, and of the result's
  /// gradient.
  Piece statistics(const Piece& kept);
  Piece result_gradient(const Piece& given);

 private:
  LibraryCall& library_call_;
  const Call& call_;
  Piece numbers_;
  Piece mask_;
  Piece peaks_;  ///< Of its rows.
};

}  // namespace troupe::kernels::cuda
