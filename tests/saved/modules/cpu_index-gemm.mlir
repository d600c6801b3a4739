builtin.module {
  func.func @main(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %0 = idx.plan %kind : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %sums = idx.scatter_add %x[%dst], %bent axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %most = idx.scatter_max %sums[%dst], %rows axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    func.return %most, %picked : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>
  }
  func.func @main_vjp(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %0: tensor<?x4xf32, #idx.dims<"d0">>, %1: tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) attributes {idx.vjp_of = "main", idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %2 = idx.plan %kind : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %2 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %sums = idx.scatter_add %x[%dst], %bent axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %most = idx.scatter_max %sums[%dst], %rows axis 0 : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    %3 = idx.mul %bent, %bent : tensor<?x4xf32, #idx.dims<"d1">>
    %4 = idx.constant 1.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %5 = idx.sub %4, %3 : tensor<?x4xf32, #idx.dims<"d1">>
    %6 = idx.gather %most[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %7 = idx.eq %sums, %most : tensor<?x4xi1, #idx.dims<"d0">>
    %8 = idx.eq %rows, %6 : tensor<?x4xi1, #idx.dims<"d1">>
    %9 = idx.ne %sums, %sums : tensor<?x4xi1, #idx.dims<"d0">>
    %10 = idx.ne %rows, %rows : tensor<?x4xi1, #idx.dims<"d1">>
    %11 = idx.or %7, %9 : tensor<?x4xi1, #idx.dims<"d0">>
    %12 = idx.or %8, %10 : tensor<?x4xi1, #idx.dims<"d1">>
    %13 = idx.cast %11 : tensor<?x4xi64, #idx.dims<"d0">>
    %14 = idx.cast %12 : tensor<?x4xi64, #idx.dims<"d1">>
    %15 = idx.scatter_add %13[%dst], %14 axis 0 : tensor<?x4xi64, #idx.dims<"d0">>
    %16 = idx.constant 1 : tensor<?x4xi64, #idx.dims<"d0">>
    %17 = idx.maximum %15, %16 : tensor<?x4xi64, #idx.dims<"d0">>
    %18 = idx.cast %17 : tensor<?x4xf32, #idx.dims<"d0">>
    %19 = idx.constant 0.0 : tensor<?x9xf32, #idx.dims<"B">>
    %20 = idx.scatter_add %19[%row, %picks], %1 axis 0 : tensor<?x9xf32, #idx.dims<"B">>
    %21 = idx.div %0, %18 : tensor<?x4xf32, #idx.dims<"d0">>
    %22 = idx.gather %21[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %23 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %24 = idx.select %12, %22, %23 : tensor<?x4xf32, #idx.dims<"d1">>
    %25 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d0">>
    %26 = idx.select %11, %21, %25 : tensor<?x4xf32, #idx.dims<"d0">>
    %27 = idx.gather %26[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %28 = idx.mul %27, %5 : tensor<?x4xf32, #idx.dims<"d1">>
    %29 = idx.plan %kind : !idx.plan<"d1", "d2">
    %30 = idx.bmm %28, %w "an,bnk->ak" by %29 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %31 = idx.add %24, %30 : tensor<?x4xf32, #idx.dims<"d1">>
    %32 = idx.plan %kind : !idx.plan<"d1", "d2">
    %33 = idx.bmm %rows, %28 "ak,an->bnk" by %32 pairing "ab" : tensor<?x4x4xf32, #idx.dims<"d2">>
    %34 = idx.scatter_add %26[%src], %31 axis 0 wrap : tensor<?x4xf32, #idx.dims<"d0">>
    func.return %most, %picked, %34, %33, %20 : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>
  }
}
