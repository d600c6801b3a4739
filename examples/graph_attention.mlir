// Attention over the edges of a graph, with 4 heads of 16 features:
//
//   out[n] = sum over the edges e into n of softmax(score)[e] * x[src[e]]
//
// The softmax over each node's edges is no op of its own: it is a max, an exp and a sum.
!nodes = tensor<?x4x16xf32, #idx.dims<"N">>
!ends = tensor<?xi64, #idx.dims<"E">>
!per_node = tensor<?x4xf32, #idx.dims<"N">>
!per_edge = tensor<?x4xf32, #idx.dims<"E">>

func.func @attention(%x: !nodes, %score: !per_edge, %src: !ends, %dst: !ends) -> !nodes {
  // Subtracting the largest score changes nothing but the rounding, so it needs no gradient.
  %fixed = idx.stop_gradient %score : !per_edge
  %lowest = idx.constant -inf : !per_node
  %top = idx.scatter_max %lowest[%dst], %fixed axis 0 : !per_node
  %edge_top = idx.gather %top[%dst] axis 0 : !per_edge
  %shifted = idx.sub %score, %edge_top : !per_edge
  %mass = idx.exp %shifted : !per_edge

  %no_mass = idx.constant 0.0 : !per_node
  %total = idx.scatter_add %no_mass[%dst], %mass axis 0 : !per_node
  %edge_total = idx.gather %total[%dst] axis 0 : !per_edge
  %share = idx.div %mass, %edge_total : !per_edge

  %neighbours = idx.gather %x[%src] axis 0 : tensor<?x4x16xf32>
  %shares = idx.broadcast %share axes [2] : tensor<?x4x16xf32>
  %messages = idx.mul %neighbours, %shares : tensor<?x4x16xf32>
  %zeros = idx.constant 0.0 : !nodes
  %out = idx.scatter_add %zeros[%dst], %messages axis 0 : !nodes
  func.return %out : !nodes
}
