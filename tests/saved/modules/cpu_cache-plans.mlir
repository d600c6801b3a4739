builtin.module {
  func.func @main(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %0 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %1 = idx.plan %dst cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %sums = idx.segment_reduce add %x[%1], %bent axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %most = idx.segment_reduce max %sums[%1], %rows axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    func.return %most, %picked : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>
  }
  func.func @main_vjp(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %0: tensor<?x4xf32, #idx.dims<"d0">>, %1: tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) attributes {idx.vjp_of = "main", idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %2 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %2 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %3 = idx.plan %dst cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %sums = idx.segment_reduce add %x[%3], %bent axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %most = idx.segment_reduce max %sums[%3], %rows axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    %4 = idx.mul %bent, %bent : tensor<?x4xf32, #idx.dims<"d1">>
    %5 = idx.constant 1.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %6 = idx.sub %5, %4 : tensor<?x4xf32, #idx.dims<"d1">>
    %7 = idx.gather %most[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %8 = idx.eq %sums, %most : tensor<?x4xi1, #idx.dims<"d0">>
    %9 = idx.eq %rows, %7 : tensor<?x4xi1, #idx.dims<"d1">>
    %10 = idx.ne %sums, %sums : tensor<?x4xi1, #idx.dims<"d0">>
    %11 = idx.ne %rows, %rows : tensor<?x4xi1, #idx.dims<"d1">>
    %12 = idx.or %8, %10 : tensor<?x4xi1, #idx.dims<"d0">>
    %13 = idx.or %9, %11 : tensor<?x4xi1, #idx.dims<"d1">>
    %14 = idx.cast %12 : tensor<?x4xi64, #idx.dims<"d0">>
    %15 = idx.cast %13 : tensor<?x4xi64, #idx.dims<"d1">>
    %16 = idx.segment_reduce add %14[%3], %15 axis 0 of %dst : tensor<?x4xi64, #idx.dims<"d0">>
    %17 = idx.constant 1 : tensor<?x4xi64, #idx.dims<"d0">>
    %18 = idx.maximum %16, %17 : tensor<?x4xi64, #idx.dims<"d0">>
    %19 = idx.cast %18 : tensor<?x4xf32, #idx.dims<"d0">>
    %20 = idx.constant 0.0 : tensor<?x9xf32, #idx.dims<"B">>
    %21 = idx.scatter_add %20[%row, %picks], %1 axis 0 : tensor<?x9xf32, #idx.dims<"B">>
    %22 = idx.div %0, %19 : tensor<?x4xf32, #idx.dims<"d0">>
    %23 = idx.gather %22[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %24 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %25 = idx.select %13, %23, %24 : tensor<?x4xf32, #idx.dims<"d1">>
    %26 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d0">>
    %27 = idx.select %12, %22, %26 : tensor<?x4xf32, #idx.dims<"d0">>
    %28 = idx.gather %27[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %29 = idx.mul %28, %6 : tensor<?x4xf32, #idx.dims<"d1">>
    %30 = idx.bmm %29, %w "an,bnk->ak" by %2 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %31 = idx.add %25, %30 : tensor<?x4xf32, #idx.dims<"d1">>
    %32 = idx.bmm %rows, %29 "ak,an->bnk" by %2 pairing "ab" : tensor<?x4x4xf32, #idx.dims<"d2">>
    %33 = idx.plan %src wrap cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %34 = idx.segment_reduce add %27[%33], %31 axis 0 of %src : tensor<?x4xf32, #idx.dims<"d0">>
    func.return %most, %picked, %34, %32, %21 : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>
  }
}
