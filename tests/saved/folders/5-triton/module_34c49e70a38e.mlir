builtin.module {
  func.func @gcn(%x: tensor<?x64xf32, #idx.dims<"N">>, %src: tensor<?xi64, #idx.dims<"E">>, %dst: tensor<?xi64, #idx.dims<"E">>, %weight: tensor<?xf32, #idx.dims<"E">>) -> tensor<?x64xf32, #idx.dims<"N">> {
    %neighbours = idx.gather %x[%src] axis 0 : tensor<?x64xf32, #idx.dims<"E">>
    %weights = idx.broadcast %weight axes [1] : tensor<?x64xf32, #idx.dims<"E">>
    %messages = idx.mul %neighbours, %weights : tensor<?x64xf32, #idx.dims<"E">>
    %zeros = idx.constant 0.0 : tensor<?x64xf32, #idx.dims<"N">>
    %out = idx.scatter_add %zeros[%dst], %messages axis 0 : tensor<?x64xf32, #idx.dims<"N">>
    func.return %out : tensor<?x64xf32, #idx.dims<"N">>
  }
  func.func @scores(%queries: tensor<?x?x4x16xf32, #idx.dims<"d0", "d1">>, %keys: tensor<?x?x4x16xf32, #idx.dims<"d0", "d2">>) -> tensor<?x4x?x?xf32, #idx.dims<"d0", "d1", "d2">> {
    %scores = idx.bmm %queries, %keys "blhd,bshd->bhls" : tensor<?x4x?x?xf32, #idx.dims<"d0", "d1", "d2">>
    func.return %scores : tensor<?x4x?x?xf32, #idx.dims<"d0", "d1", "d2">>
  }
  func.func @cumulated(%x: tensor<5x12xbf16>, %w: tensor<3x12xbf16>, %b: tensor<3xbf16>) -> tensor<5x3xbf16> {
    %bias = idx.broadcast %b axes [0] : tensor<5x3xbf16>
    %y = idx.bmm %x, %w "mk,nk->mn" plus %bias : tensor<5x3xbf16>
    %sums = idx.cumsum %y axis 0 : tensor<5x3xbf16>
    func.return %sums : tensor<5x3xbf16>
  }
  func.func @smallest(%x: tensor<?xf32, #idx.dims<"d0">>, %k: tensor<i64>) -> tensor<?xf32, #idx.dims<"K">> {
    idx.bind_size %k as "K"
    %order = idx.argsort %x : tensor<?xi64, #idx.dims<"K">>
    %y = idx.gather %x[%order] axis 0 : tensor<?xf32, #idx.dims<"K">>
    func.return %y : tensor<?xf32, #idx.dims<"K">>
  }
}
