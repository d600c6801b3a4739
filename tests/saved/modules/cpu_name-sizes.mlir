builtin.module {
  func.func @main(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %own = idx.gather %w[%kind] axis 0 : tensor<?x4x4xf32, #idx.dims<"d1">>
    %turned = idx.permute %own order [0, 2, 1] : tensor<?x4x4xf32, #idx.dims<"d1">>
    %product = idx.bmm %rows, %turned "ek,ekn->en" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %sums = idx.scatter_add %x[%dst], %bent axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %most = idx.scatter_max %sums[%dst], %rows axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    func.return %most, %picked : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>
  }
}
