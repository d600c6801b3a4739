// Attention scores from queries and keys that are stored as [batch, position, head, feature].
//
// Eager torch copies both operands to put the heads first. `fold-permutes` turns each permute
// into strides of the product, so nothing is copied:
//
//   idxc opt examples/permuted_gemm.mlir -p fold-permutes
func.func @scores(
    %queries: tensor<?x?x4x16xf32, #idx.dims<"B", "L">>,
    %keys: tensor<?x?x4x16xf32, #idx.dims<"B", "S">>) -> tensor<?x4x?x?xf32> {
  %q = idx.permute %queries order [0, 2, 1, 3] : tensor<?x4x?x16xf32>
  %k = idx.permute %keys order [0, 2, 3, 1] : tensor<?x4x16x?xf32>
  // Each letter names an axis. One that the result lacks, d, is summed over.
  %scores = idx.bmm %q, %k "bhld,bhds->bhls" : tensor<?x4x?x?xf32>
  func.return %scores : tensor<?x4x?x?xf32>
}
