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
  func.func @main_vjp(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %0: tensor<?x4xf32, #idx.dims<"d0">>, %1: tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) attributes {idx.vjp_of = "main", idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %own = idx.gather %w[%kind] axis 0 : tensor<?x4x4xf32, #idx.dims<"d1">>
    %turned = idx.permute %own order [0, 2, 1] : tensor<?x4x4xf32, #idx.dims<"d1">>
    %product = idx.bmm %rows, %turned "ek,ekn->en" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %sums = idx.scatter_add %x[%dst], %bent axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %most = idx.scatter_max %sums[%dst], %rows axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    %2 = idx.mul %bent, %bent : tensor<?x4xf32, #idx.dims<"d1">>
    %3 = idx.constant 1.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %4 = idx.sub %3, %2 : tensor<?x4xf32, #idx.dims<"d1">>
    %5 = idx.gather %most[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %6 = idx.eq %sums, %most : tensor<?x4xi1, #idx.dims<"d0">>
    %7 = idx.eq %rows, %5 : tensor<?x4xi1, #idx.dims<"d1">>
    %8 = idx.ne %sums, %sums : tensor<?x4xi1, #idx.dims<"d0">>
    %9 = idx.ne %rows, %rows : tensor<?x4xi1, #idx.dims<"d1">>
    %10 = idx.or %6, %8 : tensor<?x4xi1, #idx.dims<"d0">>
    %11 = idx.or %7, %9 : tensor<?x4xi1, #idx.dims<"d1">>
    %12 = idx.cast %10 : tensor<?x4xi64, #idx.dims<"d0">>
    %13 = idx.cast %11 : tensor<?x4xi64, #idx.dims<"d1">>
    %14 = idx.scatter_add %12[%dst], %13 axis 0 : tensor<?x4xi64, #idx.dims<"d0">>
    %15 = idx.constant 1 : tensor<?x4xi64, #idx.dims<"d0">>
    %16 = idx.maximum %14, %15 : tensor<?x4xi64, #idx.dims<"d0">>
    %17 = idx.cast %16 : tensor<?x4xf32, #idx.dims<"d0">>
    %18 = idx.constant 0.0 : tensor<?x9xf32, #idx.dims<"B">>
    %19 = idx.scatter_add %18[%row, %picks], %1 axis 0 : tensor<?x9xf32, #idx.dims<"B">>
    %20 = idx.div %0, %17 : tensor<?x4xf32, #idx.dims<"d0">>
    %21 = idx.gather %20[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %22 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %23 = idx.select %11, %21, %22 : tensor<?x4xf32, #idx.dims<"d1">>
    %24 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d0">>
    %25 = idx.select %10, %20, %24 : tensor<?x4xf32, #idx.dims<"d0">>
    %26 = idx.gather %25[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %27 = idx.mul %26, %4 : tensor<?x4xf32, #idx.dims<"d1">>
    %28 = idx.bmm %rows, %27 "ek,en->ekn" : tensor<?x4x4xf32, #idx.dims<"d1">>
    %29 = idx.bmm %27, %turned "en,ekn->ek" : tensor<?x4xf32, #idx.dims<"d1">>
    %30 = idx.add %23, %29 : tensor<?x4xf32, #idx.dims<"d1">>
    %31 = idx.permute %28 order [0, 2, 1] : tensor<?x4x4xf32, #idx.dims<"d1">>
    %32 = idx.constant 0.0 : tensor<?x4x4xf32, #idx.dims<"d2">>
    %33 = idx.scatter_add %32[%kind], %31 axis 0 : tensor<?x4x4xf32, #idx.dims<"d2">>
    %34 = idx.scatter_add %25[%src], %30 axis 0 wrap : tensor<?x4xf32, #idx.dims<"d0">>
    func.return %most, %picked, %34, %33, %19 : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>
  }
}
