builtin.module {
  func.func @main(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) {
    %0 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %1 = idx.plan %dst cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %rows = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %2 = idx.load %src[%o] : i64
      %3 = idx.check_index %2 below "d0" wrap origin "idx.gather" : i64
      %4 = idx.load %x[%3, %f] : f32
      idx.store %4 to 0[%o, %f]
    }
    %product = idx.bmm %rows, %w "ak,bnk->an" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %most, %picked = idx.group -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">> {
      %most_1 = idx.fused by %1 (%s: segment "d0", %e: entry "d1", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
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
      %picked_1 = idx.fused (%o_1: outer "B", %f_2: feature 3) -> tensor<?x3xf32, #idx.dims<"B">> {
        %13 = idx.load %picks[%o_1, %f_2] : i64
        %14 = idx.check_index %13 below 9 origin "idx.gather" : i64
        %15 = idx.load %scores[%o_1, %14] : f32
        idx.store %15 to 0[%o_1, %f_2]
      }
      idx.yield %most_1, %picked_1
    }
    func.return %most, %picked : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>
  }
  func.func @main_forward(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d0">, tensor<?x4xf32, #idx.dims<"d0">>) attributes {idx.forward_of = "main"} {
    %0 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %1 = idx.plan %dst cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %rows = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %2 = idx.load %src[%o] : i64
      %3 = idx.check_index %2 below "d0" wrap origin "idx.gather" : i64
      %4 = idx.load %x[%3, %f] : f32
      idx.store %4 to 0[%o, %f]
    }
    %product = idx.bmm %rows, %w "ak,bnk->an" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %sums, %most, %picked = idx.group -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">> {
      %sums_1, %most_1 = idx.fused by %1 (%s: segment "d0", %e: entry "d1", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">> {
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
      %picked_1 = idx.fused (%o_1: outer "B", %f_2: feature 3) -> tensor<?x3xf32, #idx.dims<"B">> {
        %13 = idx.load %picks[%o_1, %f_2] : i64
        %14 = idx.check_index %13 below 9 origin "idx.gather" : i64
        %15 = idx.load %scores[%o_1, %14] : f32
        idx.store %15 to 0[%o_1, %f_2]
      }
      idx.yield %sums_1, %most_1, %picked_1
    }
    func.return %most, %picked, %0, %product, %1, %sums : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d0">, tensor<?x4xf32, #idx.dims<"d0">>
  }
  func.func @main_backward(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %most: tensor<?x4xf32, #idx.dims<"d0">>, %0: !idx.plan<"d1", "d2">, %product: tensor<?x4xf32, #idx.dims<"d1">>, %1: !idx.plan<"d1", "d0">, %sums: tensor<?x4xf32, #idx.dims<"d0">>, %2: tensor<?x4xf32, #idx.dims<"d0">>, %3: tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) attributes {idx.backward_of = "main", idx.saved = [0 : i64, 1 : i64, 2 : i64, 3 : i64, 6 : i64, 7 : i64, 9 : i64, 10 : i64, 11 : i64, 12 : i64], idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} {
    %4 = idx.plan %src wrap cached origin "idx.scatter_add" : !idx.plan<"d1", "d0">
    %rows, %5 = idx.group -> tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x9xf32, #idx.dims<"B">> {
      %rows_1 = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
        %6 = idx.load %src[%o] : i64
        %7 = idx.check_index %6 below "d0" wrap origin "idx.gather" : i64
        %8 = idx.load %x[%7, %f] : f32
        idx.store %8 to 0[%o, %f]
      }
      %9 = idx.fused (%o_1: outer "B", %s: segment 9, %e: entry 3) -> tensor<?x9xf32, #idx.dims<"B">> {
        %10 = idx.load %picks[%o_1, %e] : i64
        %11 = idx.check_index %10 below 9 origin "idx.scatter_add" : i64
        %12 = idx.load %3[%o_1, %e] : f32
        %13 = idx.reduce add %12 over %e : f32
        idx.key %11
        idx.store %13 to 0[%o_1, %s]
      }
      idx.yield %rows_1, %9
    }
    %14, %15 = idx.fused by %1 (%s_1: segment "d0", %e_1: entry "d1", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">> {
      %16 = idx.load %rows[%e_1, %f_1] : f32
      %17 = idx.load %most[%s_1, %f_1] : f32
      %18 = idx.eq %16, %17 : i1
      %19 = idx.ne %16, %16 : i1
      %20 = idx.or %18, %19 : i1
      %21 = idx.cast %20 : i64
      %22 = idx.reduce add %21 over %e_1 : i64
      %23 = idx.load %sums[%s_1, %f_1] : f32
      %24 = idx.eq %23, %17 : i1
      %25 = idx.ne %23, %23 : i1
      %26 = idx.or %24, %25 : i1
      %27 = idx.cast %26 : i64
      %28 = idx.add %27, %22 : i64
      %29 = idx.load %2[%s_1, %f_1] : f32
      %30 = idx.constant 1 : i64
      %31 = idx.maximum %28, %30 : i64
      %32 = idx.cast %31 : f32
      %33 = idx.div %29, %32 : f32
      %34 = idx.constant 0.0 : f32
      %35 = idx.select %26, %33, %34 : f32
      idx.store %33 to 0[%s_1, %f_1]
      idx.store %35 to 1[%s_1, %f_1]
    }
    %36 = idx.fused (%o_2: outer "d1", %f_2: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %37 = idx.load %dst[%o_2] : i32
      %38 = idx.check_index %37 below "d0" origin "idx.gather" : i64
      %39 = idx.load %15[%38, %f_2] : f32
      %40 = idx.constant 1.0 : f32
      %41 = idx.load %product[%o_2, %f_2] : f32
      %42 = idx.tanh %41 : f32
      %43 = idx.mul %42, %42 : f32
      %44 = idx.sub %40, %43 : f32
      %45 = idx.mul %39, %44 : f32
      idx.store %45 to 0[%o_2, %f_2]
    }
    %46 = idx.bmm %36, %w "an,bnk->ak" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %47 = idx.bmm %rows, %36 "ak,an->bnk" by %0 pairing "ab" : tensor<?x4x4xf32, #idx.dims<"d2">>
    %48 = idx.fused by %4 (%s_2: segment "d0", %e_2: entry "d1", %f_3: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
      %49 = idx.load %rows[%e_2, %f_3] : f32
      %50 = idx.load %dst[%e_2] : i32
      %51 = idx.check_index %50 below "d0" origin "idx.gather" : i64
      %52 = idx.load %most[%51, %f_3] : f32
      %53 = idx.eq %49, %52 : i1
      %54 = idx.ne %49, %49 : i1
      %55 = idx.or %53, %54 : i1
      %56 = idx.load %14[%51, %f_3] : f32
      %57 = idx.constant 0.0 : f32
      %58 = idx.select %55, %56, %57 : f32
      %59 = idx.load %46[%e_2, %f_3] : f32
      %60 = idx.add %58, %59 : f32
      %61 = idx.reduce add %60 over %e_2 : f32
      %62 = idx.load %15[%s_2, %f_3] : f32
      %63 = idx.add %62, %61 : f32
      idx.store %63 to 0[%s_2, %f_3]
    }
    func.return %48, %47, %5 : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>
  }
}
