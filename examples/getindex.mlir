// x[ids, :, :]
//
// `wrap` lets a negative index count from the end, as in Python. The gradient is a scatter-add,
// in which the rows of repeated ids meet. A bare ? is a size that idxc names by itself.
func.func @getindex(%x: tensor<?x1x32xf32>, %ids: tensor<?xi64>) -> tensor<?x1x32xf32> {
  %rows = idx.gather %x[%ids] axis 0 wrap : tensor<?x1x32xf32>
  func.return %rows : tensor<?x1x32xf32>
}
