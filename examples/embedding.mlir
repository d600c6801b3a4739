// An embedding of a batch of sentences, plus a learnt vector for each position:
//
//   out[b, l] = table[ids[b, l]] + positions[l]
//
// An index may have any rank: its axes take the place of the axis that it selects from. Words are
// skewed, so in the gradient a few rows of the table receive most of the entries.
func.func @embedding(
    %table: tensor<?x64xf32, #idx.dims<"V">>,
    %ids: tensor<?x?xi64, #idx.dims<"B", "L">>,
    %positions: tensor<?x64xf32>) -> tensor<?x?x64xf32> {
  %words = idx.gather %table[%ids] axis 0 : tensor<?x?x64xf32>
  // Broadcasting is always written out. Here the batch axis is the new one.
  %places = idx.broadcast %positions axes [0] : tensor<?x?x64xf32>
  %out = idx.add %words, %places : tensor<?x?x64xf32>
  func.return %out : tensor<?x?x64xf32>
}
