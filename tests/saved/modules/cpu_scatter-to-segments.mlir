builtin.module {
  func.func @main(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %0 = idx.plan %kind : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %1 = idx.plan %dst origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %sums = idx.segment_reduce add %x[%1], %bent axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %2 = idx.plan %dst origin "idx.scatter_max" : !idx.plan<"d1", "d0">
    %most = idx.segment_reduce max %sums[%2], %rows axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    func.return %most, %picked : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>
  }
  func.func @main_vjp(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %0: tensor<?x4xf32, #idx.dims<"d0">>, %1: tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) attributes {idx.vjp_of = "main", idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} {
    %rows = idx.gather %x[%src] axis 0 wrap : tensor<?x4xf32, #idx.dims<"d1">>
    %2 = idx.plan %kind : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %2 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %bent = idx.tanh %product : tensor<?x4xf32, #idx.dims<"d1">>
    %3 = idx.plan %dst origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %sums = idx.segment_reduce add %x[%3], %bent axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %4 = idx.plan %dst origin "idx.scatter_max" : !idx.plan<"d1", "d0">
    %most = idx.segment_reduce max %sums[%4], %rows axis 0 of %dst : tensor<?x4xf32, #idx.dims<"d0">>
    %row = idx.iota axis 0 : tensor<?x3xi64, #idx.dims<"B">>
    %picked = idx.gather %scores[%row, %picks] axis 0 : tensor<?x3xf32, #idx.dims<"B">>
    %5 = idx.mul %bent, %bent : tensor<?x4xf32, #idx.dims<"d1">>
    %6 = idx.constant 1.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %7 = idx.sub %6, %5 : tensor<?x4xf32, #idx.dims<"d1">>
    %8 = idx.gather %most[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %9 = idx.eq %sums, %most : tensor<?x4xi1, #idx.dims<"d0">>
    %10 = idx.eq %rows, %8 : tensor<?x4xi1, #idx.dims<"d1">>
    %11 = idx.ne %sums, %sums : tensor<?x4xi1, #idx.dims<"d0">>
    %12 = idx.ne %rows, %rows : tensor<?x4xi1, #idx.dims<"d1">>
    %13 = idx.or %9, %11 : tensor<?x4xi1, #idx.dims<"d0">>
    %14 = idx.or %10, %12 : tensor<?x4xi1, #idx.dims<"d1">>
    %15 = idx.cast %13 : tensor<?x4xi64, #idx.dims<"d0">>
    %16 = idx.cast %14 : tensor<?x4xi64, #idx.dims<"d1">>
    %17 = idx.plan %dst origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %18 = idx.segment_reduce add %15[%17], %16 axis 0 of %dst : tensor<?x4xi64, #idx.dims<"d0">>
    %19 = idx.constant 1 : tensor<?x4xi64, #idx.dims<"d0">>
    %20 = idx.maximum %18, %19 : tensor<?x4xi64, #idx.dims<"d0">>
    %21 = idx.cast %20 : tensor<?x4xf32, #idx.dims<"d0">>
    %22 = idx.constant 0.0 : tensor<?x9xf32, #idx.dims<"B">>
    %23 = idx.scatter_add %22[%row, %picks], %1 axis 0 : tensor<?x9xf32, #idx.dims<"B">>
    %24 = idx.div %0, %21 : tensor<?x4xf32, #idx.dims<"d0">>
    %25 = idx.gather %24[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %26 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d1">>
    %27 = idx.select %14, %25, %26 : tensor<?x4xf32, #idx.dims<"d1">>
    %28 = idx.constant 0.0 : tensor<?x4xf32, #idx.dims<"d0">>
    %29 = idx.select %13, %24, %28 : tensor<?x4xf32, #idx.dims<"d0">>
    %30 = idx.gather %29[%dst] axis 0 : tensor<?x4xf32, #idx.dims<"d1">>
    %31 = idx.mul %30, %7 : tensor<?x4xf32, #idx.dims<"d1">>
    %32 = idx.plan %kind : !idx.plan<"d1", "d2">
    %33 = idx.bmm %31, %w "an,bnk->ak" by %32 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %34 = idx.add %27, %33 : tensor<?x4xf32, #idx.dims<"d1">>
    %35 = idx.plan %kind : !idx.plan<"d1", "d2">
    %36 = idx.bmm %rows, %31 "ak,an->bnk" by %35 pairing "ab" : tensor<?x4x4xf32, #idx.dims<"d2">>
    %37 = idx.plan %src wrap origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %38 = idx.segment_reduce add %29[%37], %34 axis 0 of %src : tensor<?x4xf32, #idx.dims<"d0">>
    func.return %most, %picked, %38, %36, %23 : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>
  }
}
