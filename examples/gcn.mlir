// The message passing of a graph convolution:
//
//   out[dst[e]] += weight[e] * x[src[e]]      for each edge e
//
// N (nodes) and E (edges) are known only at run time. The three E x 64 tensors below are never
// allocated: the gather, the product and the scatter become one kernel, and so does the gradient.
!nodes = tensor<?x64xf32, #idx.dims<"N">>
!ends = tensor<?xi64, #idx.dims<"E">>

func.func @gcn(%x: !nodes, %src: !ends, %dst: !ends, %weight: tensor<?xf32>) -> !nodes {
  %neighbours = idx.gather %x[%src] axis 0 : tensor<?x64xf32>
  %weights = idx.broadcast %weight axes [1] : tensor<?x64xf32>
  %messages = idx.mul %neighbours, %weights : tensor<?x64xf32>
  %zeros = idx.constant 0.0 : !nodes
  %out = idx.scatter_add %zeros[%dst], %messages axis 0 : !nodes
  func.return %out : !nodes
}
