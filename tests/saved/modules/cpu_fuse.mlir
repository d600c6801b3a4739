builtin.module {
  func.func @main(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) {
    %rows = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %0 = idx.load %src[%o] : i64
      %1 = idx.check_index %0 below "d0" wrap origin "idx.gather" : i64
      %2 = idx.load %x[%1, %f] : f32
      idx.store %2 to 0[%o, %f]
    }
    %3 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %3 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %4 = idx.plan %dst cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %most = idx.fused by %4 (%s: segment "d0", %e: entry "d1", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
      %5 = idx.load %product[%e, %f_1] : f32
      %6 = idx.tanh %5 : f32
      %7 = idx.reduce add %6 over %e : f32
      %8 = idx.load %x[%s, %f_1] : f32
      %9 = idx.add %8, %7 : f32
      %10 = idx.load %rows[%e, %f_1] : f32
      %11 = idx.reduce max %10 over %e : f32
      %12 = idx.maximum %9, %11 : f32
      idx.store %12 to 0[%s, %f_1]
    }
    %picked = idx.fused (%o_1: outer "B", %f_2: feature 3) -> tensor<?x3xf32, #idx.dims<"B">> {
      %13 = idx.load %picks[%o_1, %f_2] : i64
      %14 = idx.check_index %13 below 9 origin "idx.gather" : i64
      %15 = idx.load %scores[%o_1, %14] : f32
      idx.store %15 to 0[%o_1, %f_2]
    }
    func.return %most, %picked : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>
  }
  func.func @main_forward(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d0">, tensor<?x4xf32, #idx.dims<"d0">>) attributes {idx.forward_of = "main"} {
    %rows = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %0 = idx.load %src[%o] : i64
      %1 = idx.check_index %0 below "d0" wrap origin "idx.gather" : i64
      %2 = idx.load %x[%1, %f] : f32
      idx.store %2 to 0[%o, %f]
    }
    %3 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %product = idx.bmm %rows, %w "ak,bnk->an" by %3 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %4 = idx.plan %dst cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %sums, %most = idx.fused by %4 (%s: segment "d0", %e: entry "d1", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">> {
      %5 = idx.load %product[%e, %f_1] : f32
      %6 = idx.tanh %5 : f32
      %7 = idx.reduce add %6 over %e : f32
      %8 = idx.load %x[%s, %f_1] : f32
      %9 = idx.add %8, %7 : f32
      %10 = idx.load %rows[%e, %f_1] : f32
      %11 = idx.reduce max %10 over %e : f32
      %12 = idx.maximum %9, %11 : f32
      idx.store %9 to 0[%s, %f_1]
      idx.store %12 to 1[%s, %f_1]
    }
    %picked = idx.fused (%o_1: outer "B", %f_2: feature 3) -> tensor<?x3xf32, #idx.dims<"B">> {
      %13 = idx.load %picks[%o_1, %f_2] : i64
      %14 = idx.check_index %13 below 9 origin "idx.gather" : i64
      %15 = idx.load %scores[%o_1, %14] : f32
      idx.store %15 to 0[%o_1, %f_2]
    }
    func.return %most, %picked, %3, %product, %4, %sums : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d0">, tensor<?x4xf32, #idx.dims<"d0">>
  }
  func.func @main_backward(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %most: tensor<?x4xf32, #idx.dims<"d0">>, %0: !idx.plan<"d1", "d2">, %product: tensor<?x4xf32, #idx.dims<"d1">>, %1: !idx.plan<"d1", "d0">, %sums: tensor<?x4xf32, #idx.dims<"d0">>, %2: tensor<?x4xf32, #idx.dims<"d0">>, %3: tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) attributes {idx.backward_of = "main", idx.saved = [0 : i64, 1 : i64, 2 : i64, 3 : i64, 6 : i64, 7 : i64, 9 : i64, 10 : i64, 11 : i64, 12 : i64], idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} {
    %rows = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %4 = idx.load %src[%o] : i64
      %5 = idx.check_index %4 below "d0" wrap origin "idx.gather" : i64
      %6 = idx.load %x[%5, %f] : f32
      idx.store %6 to 0[%o, %f]
    }
    %7, %8 = idx.fused by %1 (%s: segment "d0", %e: entry "d1", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">> {
      %9 = idx.load %rows[%e, %f_1] : f32
      %10 = idx.load %most[%s, %f_1] : f32
      %11 = idx.eq %9, %10 : i1
      %12 = idx.ne %9, %9 : i1
      %13 = idx.or %11, %12 : i1
      %14 = idx.cast %13 : i64
      %15 = idx.reduce add %14 over %e : i64
      %16 = idx.load %sums[%s, %f_1] : f32
      %17 = idx.eq %16, %10 : i1
      %18 = idx.ne %16, %16 : i1
      %19 = idx.or %17, %18 : i1
      %20 = idx.cast %19 : i64
      %21 = idx.add %20, %15 : i64
      %22 = idx.load %2[%s, %f_1] : f32
      %23 = idx.constant 1 : i64
      %24 = idx.maximum %21, %23 : i64
      %25 = idx.cast %24 : f32
      %26 = idx.div %22, %25 : f32
      %27 = idx.constant 0.0 : f32
      %28 = idx.select %19, %26, %27 : f32
      idx.store %26 to 0[%s, %f_1]
      idx.store %28 to 1[%s, %f_1]
    }
    %29 = idx.fused (%o_1: outer "B", %s_1: segment 9, %e_1: entry 3) -> tensor<?x9xf32, #idx.dims<"B">> {
      %30 = idx.load %picks[%o_1, %e_1] : i64
      %31 = idx.check_index %30 below 9 origin "idx.scatter_add" : i64
      %32 = idx.load %3[%o_1, %e_1] : f32
      %33 = idx.reduce add %32 over %e_1 : f32
      idx.key %31
      idx.store %33 to 0[%o_1, %s_1]
    }
    %34 = idx.fused (%o_2: outer "d1", %f_2: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %35 = idx.load %dst[%o_2] : i32
      %36 = idx.check_index %35 below "d0" origin "idx.gather" : i64
      %37 = idx.load %8[%36, %f_2] : f32
      %38 = idx.constant 1.0 : f32
      %39 = idx.load %product[%o_2, %f_2] : f32
      %40 = idx.tanh %39 : f32
      %41 = idx.mul %40, %40 : f32
      %42 = idx.sub %38, %41 : f32
      %43 = idx.mul %37, %42 : f32
      idx.store %43 to 0[%o_2, %f_2]
    }
    %44 = idx.bmm %34, %w "an,bnk->ak" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %45 = idx.bmm %rows, %34 "ak,an->bnk" by %0 pairing "ab" : tensor<?x4x4xf32, #idx.dims<"d2">>
    %46 = idx.plan %src wrap cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %47 = idx.fused by %46 (%s_2: segment "d0", %e_2: entry "d1", %f_3: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
      %48 = idx.load %rows[%e_2, %f_3] : f32
      %49 = idx.load %dst[%e_2] : i32
      %50 = idx.check_index %49 below "d0" origin "idx.gather" : i64
      %51 = idx.load %most[%50, %f_3] : f32
      %52 = idx.eq %48, %51 : i1
      %53 = idx.ne %48, %48 : i1
      %54 = idx.or %52, %53 : i1
      %55 = idx.load %7[%50, %f_3] : f32
      %56 = idx.constant 0.0 : f32
      %57 = idx.select %54, %55, %56 : f32
      %58 = idx.load %44[%e_2, %f_3] : f32
      %59 = idx.add %57, %58 : f32
      %60 = idx.reduce add %59 over %e_2 : f32
      %61 = idx.load %8[%s_2, %f_3] : f32
      %62 = idx.add %61, %60 : f32
      idx.store %62 to 0[%s_2, %f_3]
    }
    func.return %47, %45, %29 : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>
  }
}
